"""The flags of `run`, and the checks that need no cluster."""

import os
import re
from typing import Any

import click

from nomad_gpu.cluster.run.meeting import PART_VARIABLES
from nomad_gpu.cluster.run.wish import Port, Volume, Wish
from nomad_gpu.core.offers.tasks import CONTAINER_DRIVERS
from nomad_gpu.core.sized_types import is_size
from nomad_gpu.text import is_unicode, parse_duration, parse_mebibytes, printable

_LEAST_RAM_MIB = 10  # Nomad's


def checked_size(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str:
    """The size in one spelling, so that a device which one job frees can go to the next."""
    if text is None:
        return ""
    text = text.replace(" ", "").upper().replace("I", "i")
    text += "B" if text.endswith(("M", "G", "i")) else ""
    if not is_size(text):
        raise click.BadParameter('give a size with a unit of MB, GB, MiB or GiB, such as "20GB"')
    return text


def checked_ram(ctx: click.Context, parameter: click.Parameter, text: str | None) -> int:
    if text is None:
        return 0
    if (mib := parse_mebibytes(checked_size(ctx, parameter, text))) < _LEAST_RAM_MIB:
        raise click.BadParameter(f"give at least {_LEAST_RAM_MIB}MiB")
    return mib


def checked_duration(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str:
    try:
        if text is None or parse_duration(text) >= 1:
            return (text or "").strip()
    except ValueError:
        pass
    raise click.BadParameter('give a duration of a second or more, such as "90m" or "48h"')


def checked_env(
    ctx: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    env = {}
    for pair in pairs:
        name, has_value, value = pair.partition("=")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise click.BadParameter("give NAME=VALUE or NAME, of letters, digits and underscores")
        if not has_value and not (name in os.environ and is_unicode(os.environ[name])):
            raise click.BadParameter(f"{name} is not set to UTF-8 text here; give {name}=VALUE")
        env[name] = value if has_value else os.environ[name]
    return env


def checked_volumes(
    ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> tuple[Volume, ...]:
    volumes = []
    for text in texts:
        if not (match := re.fullmatch(r"(/[^:]*|\w[\w.-]*):(/[^:]*)(?::(ro|rw))?", text)):
            raise click.BadParameter(
                f'"{printable(text)}" is not SOURCE:/PATH or SOURCE:/PATH:ro, where SOURCE is a '
                "host volume or a full path on the node"
            )
        volumes.append(Volume(match[1], match[2], match[3] == "ro"))
    return tuple(volumes)


def checked_ports(
    ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> tuple[Port, ...]:
    ports = {}
    for text in texts:
        match = re.fullmatch(r"(?:([1-9][0-9]{0,4}):)?([1-9][0-9]{0,4})", text)
        port = match and Port(int(match[2]), int(match[1] or 0))
        if not port or max(port) > 65535 or port.inside in ports:
            raise click.BadParameter("give each port once, as PORT or NODE_PORT:PORT, up to 65535")
        ports[port.inside] = port
    return tuple(ports.values())


def wish_of(flags: dict[str, Any]) -> Wish:
    """Raises UsageError for flags that contradict each other."""
    wish = Wish(**{name: value for name, value in flags.items() if value is not None})
    is_container = wish.drivers[0] in CONTAINER_DRIVERS
    problem = ""
    if empty := [name for name in ("image", "model", "namespace") if flags[name] == ""]:
        problem = f"--{empty[0]} is empty; give it a value, or leave it out"
    elif wish.memory and wish.gpus:
        problem = "--memory is for part of one GPU, and --gpus for whole ones; give only one"
    elif wish.nodes and not wish.command:
        problem = "--nodes needs a command, after --"
    elif wish.nodes and (taken := [name for name in PART_VARIABLES if name in wish.env]):
        problem = f"--nodes sets {taken[0]} itself; leave it out of --env"
    elif wish.nodes and any(each.on_node not in (0, each.inside) for each in wish.ports):
        problem = "with --nodes, each part is on its node's own network; give just PORT"
    elif wish.command[:1] == ("",):
        problem = "the command's first word is empty"
    elif is_container != bool(wish.image):
        problem = f"--driver {wish.driver} {'needs an' if is_container else 'takes no'} --image"
    elif not is_container and any(each.is_path for each in wish.volumes):
        problem = "only a container can mount a path; give --image, or a host volume's name"
    elif wish.volumes and wish.driver == "raw_exec":
        problem = "raw_exec can mount no volume; its command has all of the node's files anyway"
    elif not is_container and any(each.on_node not in (0, each.inside) for each in wish.ports):
        problem = "only a container's port can be mapped to another; give --image, or just PORT"
    if problem:
        raise click.UsageError(problem)
    return wish
