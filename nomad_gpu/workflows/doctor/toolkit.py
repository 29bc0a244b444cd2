"""Judges the NVIDIA Container Toolkit's settings, and whether its CDI specs fit the devices."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from nomad_gpu.config import Config
from nomad_gpu.core.on_demand.ownership import mig_rule_for
from nomad_gpu.core.records import Observed
from nomad_gpu.core.sharing.modes import is_ignored
from nomad_gpu.errors import ConfigError, Problem
from nomad_gpu.model import Device, Gpu
from nomad_gpu.nvidia import cdi
from nomad_gpu.nvidia.device_nodes import CDI_FOLDERS
from nomad_gpu.paths import on_host
from nomad_gpu.workflows.doctor.toml_files import read_toml

RUNTIME_PROGRAM = "nvidia-container-runtime"
VARIABLE_KEY = "accept-nvidia-visible-devices-envvar-when-unprivileged"
CONFIG = "/etc/nvidia-container-runtime/config.toml"
MODES = ("auto", "cdi", "csv", "jit-cdi", "legacy")
_INSTANCE_NAME = re.compile(r"\d+:\d+|MIG-.*")


class _CdiMode(msgspec.Struct, rename="kebab"):
    """Where the mode "cdi" looks for devices."""

    default_kind: str = cdi.TOOLKIT_KIND
    spec_dirs: tuple[str, ...] = CDI_FOLDERS


class _Modes(msgspec.Struct):
    """The settings of each mode."""

    cdi: _CdiMode = msgspec.field(default_factory=_CdiMode)


class _ToolkitRuntime(msgspec.Struct):
    """The settings of the toolkit's runtime."""

    mode: str = "auto"
    modes: _Modes = msgspec.field(default_factory=_Modes)


class _ToolkitConfig(msgspec.Struct):
    """What is read of the toolkit's config."""

    reads_variable: bool = msgspec.field(default=True, name=VARIABLE_KEY)
    runtime: _ToolkitRuntime = msgspec.field(default_factory=_ToolkitRuntime, name=RUNTIME_PROGRAM)


@dataclass(frozen=True)
class Toolkit:
    """How one of the toolkit's runtimes finds a container's devices."""

    reads_variable: bool  # NVIDIA_VISIBLE_DEVICES, in a container that is not privileged
    mode: str
    to_auto: str  # how to put it in the mode "auto"
    spec_folders: Sequence[str]
    spec_kind: str


def set_command(key: str, value: str) -> str:
    return f"run `nvidia-ctk config --in-place --set {key}={value}`"


def read_toolkit(program: str) -> Toolkit:
    """The settings in force for a runtime's program. Two programs have a mode in their name."""
    settings = read_toml(on_host(CONFIG), _ToolkitConfig)
    mode, to_auto = settings.runtime.mode, set_command(f"{RUNTIME_PROGRAM}.mode", "auto")
    name = Path(program).name
    if name in (f"{RUNTIME_PROGRAM}.cdi", f"{RUNTIME_PROGRAM}.legacy"):
        repoint = f"give Docker's runtime the path {RUNTIME_PROGRAM} in place of {name}"
        repoint += ", and run `systemctl reload docker`"
        to_auto = f"{to_auto}, {repoint}" if mode == "cdi" else repoint
        mode = name.removeprefix(f"{RUNTIME_PROGRAM}.")
    specs = settings.runtime.modes.cdi
    return Toolkit(settings.reads_variable, mode, to_auto, specs.spec_dirs, specs.default_kind)


def gpus_with_mig(observed: Observed, config: Config) -> list[Gpu]:
    """The offered GPUs whose devices can change."""
    return [g for g in observed.gpus if g.mig_capable and g.uuid not in config.ignored_gpu_ids]


def static_cdi_problem(toolkit: Toolkit, observed: Observed, config: Config) -> Problem | None:
    """Why a task would not get its device in the mode "cdi", which looks only in spec files."""
    for gpu in gpus_with_mig(observed, config):
        if config.mig_from_meta or mig_rule_for(gpu, config):
            cause = f"no spec will list the instances that the plugin makes on GPU {gpu.index}"
            return Problem(cause, toolkit.to_auto)
    try:
        specs = cdi.read_toolkit_specs(toolkit.spec_folders, toolkit.spec_kind)
    except ConfigError as error:
        return Problem(error.cause, toolkit.to_auto)
    for device in observed.devices:
        name = device.selector if config.device_id_strategy == "index" else device.uuid
        if not is_ignored(device, config) and (cause := _why_not_given(device, name, specs)):
            return Problem(cause, f"{toolkit.to_auto}, or {cdi.how_to_make(specs[0].path)}")
    return None


def _why_not_given(device: Device, name: str, specs: Sequence[cdi.ToolkitSpec]) -> str:
    listing = [spec for spec in specs if name in spec.nodes]
    if not listing:
        return f"{specs[0].path} does not list {name}"
    spec, *outranked = listing
    if outranked and outranked[0].path.parent == spec.path.parent:
        return f"{spec.path} and {outranked[0].path} both list {name}, so one of them must go"
    if not cdi.are_its_nodes(spec.nodes[name], device):
        return f"{spec.path} gives {name} the /dev nodes of another device"
    if missing := cdi.missing_files(spec.driver):
        return f"{spec.path} mounts {missing[0]}, which does not exist"
    return ""


def stale_instances(observed: Observed) -> list[Problem]:
    """A problem for each of the toolkit's specs that has MIG instances as they no longer are."""
    try:
        specs = cdi.read_toolkit_specs()
    except ConfigError:
        return []
    devices = {name: each for each in observed.devices for name in (each.selector, each.uuid)}
    problems = []
    for spec in specs:
        stale = [
            name
            for name, paths in spec.nodes.items()
            if _INSTANCE_NAME.fullmatch(name)
            and not (name in devices and cdi.are_its_nodes(paths, devices[name]))
        ]
        if stale:
            cause = (
                f"{spec.path} lists {min(stale)} as it was before MIG changed. A container that "
                f"asks for it as {cdi.TOOLKIT_KIND}, or with --gpus from Docker 29.2, gets no "
                "instance or another job's"
            )
            fix = f"{cdi.how_to_make(spec.path)}, and name instances by UUID"
            problems.append(Problem(cause, fix))
    return problems
