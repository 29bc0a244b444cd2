"""Writes the job as HCL, which is both what `run` submits and what `--print` prints.

A user's words pass two readers that would expand them. The first parses the file. The second runs
on the node, where it reads `config` as templates and looks up each `${name}` in `env`. Both
also put text in Unicode's composed form, NFC, so any other text is left for a shell to spell out.
"""

import re
import shlex
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nomad_gpu.cluster.job import Constraint
from nomad_gpu.cluster.run import meeting
from nomad_gpu.cluster.run.shell import KEEPER
from nomad_gpu.cluster.run.wish import GROUP, TASK, Choice, Port, Wish
from nomad_gpu.core.job_terms import ALL_OR_NOTHING
from nomad_gpu.core.offers.reservation import CDI_VARIABLE
from nomad_gpu.core.run_limits import IDLE_LIMIT, MEETING_TASK, TIME_LIMIT
from nomad_gpu.errors import RefusedError
from nomad_gpu.text import cut_short, is_unicode, printable

RUN_BY = "gpu_run_by"  # a key in the job's meta
_DOLLAR = "gpu_dollar"  # likewise; `env` has no escape, but can look a dollar sign up
_SILENCE = "24h"  # for which a node may be cut off, and its command still carry on
_LOG_FILES = 28  # of 10 MB: as many as the default ephemeral disk allows
_MEETING_MHZ, _MEETING_MIB = 100, 128  # Nomad counts these or the command's, whichever are more
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"}

_Value = str | int | bool | Sequence[str] | None  # None leaves the attribute out


class _Reference(str):
    """A value with a `${...}`, for Nomad to fill in."""


def job_file(wish: Wish, choice: Choice, job_id: str, run_by: str, is_for_1_7: bool = False) -> str:
    """Raises RefusedError for text that cannot arrive unchanged."""
    meta = {
        RUN_BY: run_by,
        TIME_LIMIT: wish.time or None,
        IDLE_LIMIT: wish.idle_limit or None,
        ALL_OR_NOTHING: "true" if wish.nodes > 1 else None,
        _DOLLAR: "$" if any("${" in value for value in wish.env.values()) else None,
    }
    settings = {
        "type": "batch",
        "namespace": wish.namespace,
        "node_pool": choice.node_pool,
        "priority": wish.priority or None,
    }
    why = "# Only these nodes could hold a job to its limits when this was written."
    rules = [[why, *_constraint(each)] for each in choice.constraints]
    group = _group(_spelled_out(wish), choice, is_for_1_7)
    lines = _block(f"job {_quoted(job_id)}", settings, _block("meta", meta), *rules, group)
    return "".join(f"{line}\n" for line in lines)


def _spelled_out(wish: Wish) -> Wish:
    """The wish, through a shell if it has text that Nomad would change, and can be sure of one."""
    odd = {name: text for name, text in wish.env.items() if not _is_kept(text)}
    if wish.image or not wish.command or (not odd and all(map(_is_kept, wish.command))):
        return wish
    steps = [f"export {name}={_in_ascii(text)}" for name, text in odd.items()]
    steps.append(" ".join(["exec", *map(_in_ascii, wish.command)]))
    env = {name: text for name, text in wish.env.items() if name not in odd}
    return replace(wish, command=("/bin/sh", "-c", "; ".join(steps)), env=env)


def _is_kept(text: str) -> bool:
    return is_unicode(text) and unicodedata.is_normalized("NFC", text)


def _in_ascii(text: str) -> str:
    """The word for a shell that gives exactly that text."""
    word = ""
    for plain, other in re.findall(r"([\0-\x7f]*)([^\0-\x7f]*)", text):
        octal = "".join(f"\\{byte:o}" for byte in other.encode(errors="surrogateescape"))
        word += (plain and shlex.quote(plain)) + (octal and f"\"$(printf '{octal}')\"")
    return word or "''"


def _group(wish: Wish, choice: Choice, is_for_1_7: bool) -> list[str]:
    once = [
        "# The command is not run again if it fails, or while its node is silent.",
        *_block("restart", {"attempts": 0, "mode": "fail"}),
        *_block("reschedule", {"attempts": 0}),
    ]
    if is_for_1_7:
        once += [f'max_client_disconnect = "{_SILENCE}"', "prevent_reschedule_on_lost = true"]
    else:
        once += _block("disconnect", {"lost_after": _SILENCE, "replace": False})
    ports = []
    for port in wish.node_ports:
        mapping = {"static": port.on_node or None, "to": port.inside if wish.maps_ports else None}
        ports.append(_block(f'port "{_label(port)}"', mapping))
    volumes = []
    for name in sorted(wish.host_volumes):
        is_read_only = all(each.is_read_only for each in wish.volumes if each.source == name)
        settings: dict[str, _Value] = {"type": "host", "source": name, "read_only": is_read_only}
        volumes.append(_block(f"volume {_quoted(name)}", settings))
    tasks, apart = [_task(wish, choice)], []
    if wish.nodes:
        ports.append([f'port "{meeting.PORT}" {{}}'])
        tasks.append(_meeting_task(wish, choice))
        apart = _block("constraint", {"operator": "distinct_hosts", "value": "true"})
    blocks = apart, once, _block("network", {}, *ports), *volumes, *tasks
    return _block(f'group "{GROUP}"', {"count": wish.nodes or None}, *blocks)


def _meeting_task(wish: Wish, choice: Choice) -> list[str]:
    words = [_as_template(word) for word in meeting.script(wish.nodes)]
    config: dict[str, _Value] = {"command": words[0], "args": words[1:]}
    if wish.image:
        config = {"image": _as_template(wish.image), "entrypoint": words, "network_mode": "host"}
    service: dict[str, _Value] = {
        "name": wish.label,
        "provider": "nomad",
        "port": meeting.PORT,
        "address_mode": "host",
        "tags": [_Reference("rank-${NOMAD_ALLOC_INDEX}")],
    }
    template = {
        "data": meeting.list_template(wish.label),
        "destination": f"local/{meeting.LIST}",
        "change_mode": "noop",
    }
    task = _block(
        f'task "{MEETING_TASK}"',
        {"driver": choice.driver},
        _block("lifecycle", {"hook": "prestart"}),
        _block("config", config),
        _block("service", service),
        _block("template", template, _block("wait", {"min": "100ms", "max": "500ms"})),
        _block("resources", {"cpu": _MEETING_MHZ, "memory": min(_MEETING_MIB, choice.ram_mib)}),
        _block("logs", {"max_files": 1, "max_file_size": 1}),
    )
    return ["# This waits until every part runs, and finds the first one's address.", *task]


def _task(wish: Wish, choice: Choice) -> list[str]:
    env = {
        name: text.replace("${", f"${{NOMAD_META_{_DOLLAR}}}{{") for name, text in wish.env.items()
    }
    address = []
    if wish.nodes:
        env |= {"NODE_RANK": _Reference("${NOMAD_ALLOC_INDEX}"), "NNODES": str(wish.nodes)}
        source = _Reference(f"${{NOMAD_ALLOC_DIR}}/{meeting.VARIABLES}")
        files = {"source": source, "destination": f"local/{meeting.VARIABLES}"}
        address = _block("template", {**files, "env": True, "change_mode": "noop"})
    mounts = [
        _block("volume_mount", {"volume": name, "destination": target, "read_only": is_read_only})
        for name, target, is_read_only in wish.volumes
        if name in wish.host_volumes
    ]
    request = choice.request
    rules = map(_constraint, request.constraints)
    title, count = f"device {_quoted(request.name)}", request.count if request.count > 1 else None
    device = _block(title, {"count": count}, *rules) or [f"{title} {{}}"]
    amounts = {"cpu": choice.cpu_mhz or None, "cores": wish.cores or None, "memory": choice.ram_mib}
    return _block(
        f'task "{TASK}"',
        {"driver": choice.driver},
        _block("config", _config(wish, choice)),
        _block("env", env),
        address,
        *mounts,
        _block("resources", amounts, device),
        _block("logs", {"max_files": _LOG_FILES}),
    )


def _config(wish: Wish, choice: Choice) -> dict[str, _Value]:
    words = [_as_template(word) for word in wish.command or KEEPER]
    if not wish.image:
        return {"command": words[0], "args": words[1:] or None}
    paths = [
        _as_template(f"{each.source}:{each.target}{':ro' if each.is_read_only else ''}")
        for each in wish.volumes
        if each.is_path
    ]
    config: dict[str, _Value] = {
        "image": _as_template(wish.image),
        "args" if wish.command else "entrypoint": words,
        "ports": [_label(port) for port in wish.ports if wish.maps_ports] or None,
        "network_mode": None if wish.maps_ports else "host",
        "volumes": paths or None,
    }
    # A container's usual 64 MB of shared memory is too little for PyTorch's loaders and for NCCL.
    shared_mib = choice.ram_mib // 2
    if choice.driver != "podman":
        return config | {"shm_size": shared_mib * 1024**2}
    return config | {
        "shm_size": f"{shared_mib}m",
        "devices": [_Reference(f"${{{CDI_VARIABLE}}}")],
        "selinux_opts": ["disable"],
    }


def _label(port: Port) -> str:
    return f"port_{port.inside}"


def _constraint(rule: Constraint) -> list[str]:
    left, right = _Reference(rule.left), rule.right or None
    return _block("constraint", {"attribute": left, "operator": rule.operator, "value": right})


def _block(title: str, settings: Mapping[str, _Value], *blocks: Sequence[str]) -> list[str]:
    """The lines of a block, or none if it would be empty."""
    given = {name: value for name, value in settings.items() if value is not None}
    width = max(map(len, given), default=0)
    lines = [f"{name:<{width}} = {_written(value)}" for name, value in given.items()]
    for block in filter(None, blocks):
        lines += ["", *block] if lines else block
    return [f"{title} {{", *(line and f"  {line}" for line in lines), "}"] if lines else []


def _written(value: str | int | Sequence[str]) -> str:
    if isinstance(value, _Reference):
        return f'"{value}"'
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, int):
        return str(value).lower()
    return f"[{', '.join(map(_written, value))}]"


def _quoted(text: str) -> str:
    """The HCL string that stands for exactly that text."""
    if not _is_kept(text):
        shown = printable(cut_short(text, 60))
        raise RefusedError(
            f'Nomad would change "{shown}", as it is not UTF-8 text in composed form',
            fix="give it in that form (NFC), or have the command read it from a file",
        )
    characters = (
        _ESCAPES.get(each) or (each if each.isprintable() else f"\\U{ord(each):08x}")
        for each in _as_template(text)
    )
    return f'"{"".join(characters)}"'


def _as_template(text: str) -> str:
    """The HCL template that gives exactly that text."""
    return re.sub(r"([$%])\{", r"\1\1{", text)
