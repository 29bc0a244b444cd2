"""Checks what would fail a task, slow it down, or hide a fault, on GPUs that are sound."""

from collections.abc import Iterator
from contextlib import closing

from nomad_gpu.config import Config
from nomad_gpu.core.health.cautions import cautions, xid_gaps
from nomad_gpu.core.records import Observed
from nomad_gpu.core.sharing.modes import is_ignored, share_mode_for
from nomad_gpu.errors import NomadGpuError, Problem
from nomad_gpu.nvidia import driver_files, smi
from nomad_gpu.nvidia.kernel_log import KernelLog
from nomad_gpu.workflows import mps
from nomad_gpu.workflows.doctor.check import Check, Result, each_or_ok, warned
from nomad_gpu.workflows.reset_checks import DRM_BLOCKS


def check_fitness(observed: Observed, hiding_problem: str, config: Config) -> Iterator[Check]:
    problems = [*observed.node_problems.values(), *_mps_problems(observed, config)]
    yield from each_or_ok("tasks", list(dict.fromkeys(problems)), "each can be given its devices")
    yield from (warned("gpus", note) for note in cautions(observed.cards, config))
    if hiding_problem:
        fix = "run Nomad as root, with CAP_SYS_ADMIN and the host's /dev"
        yield Check("gpus", Result.WARN, hiding_problem, fix)
    if asleep := [str(gpu.index) for gpu in observed.listed if gpu.persistence is False]:
        finding = (
            f"persistence mode is off on GPU {', '.join(asleep)}, so each takes seconds to wake "
            "when the plugin starts or changes it"
        )
        fix = "run nvidia-persistenced with persistence mode on, or `nvidia-smi -pm 1`"
        yield Check("gpus", Result.WARN, finding, fix)
    yield _check_xids(observed)
    if config.health.on_fault == "repair":
        yield _check_repair()


def _check_repair() -> Check:
    try:
        smi.program()
    except NomadGpuError as error:
        return warned("repair", error.problem)
    if driver_files.drm_has_gpus_open():
        return warned("repair", DRM_BLOCKS)
    return Check("repair", Result.OK, "nvidia-smi is there to reset a GPU")


def _mps_problems(observed: Observed, config: Config) -> Iterator[Problem]:
    """What would keep MPS from starting. What the plugin has met already is under `health`."""
    for device in observed.devices:
        wanted = share_mode_for(device, config).mps and not is_ignored(device, config)
        if wanted and device.uuid not in observed.mps:
            try:
                mps.check(config.state_dir, device)
            except NomadGpuError as error:
                yield error.problem


def _check_xids(observed: Observed) -> Check:
    with closing(KernelLog()) as log:
        log.read()
    if gaps := xid_gaps(observed.cards, log.problem):
        return warned("xids", gaps[0])
    return Check("xids", Result.OK, "the kernel log can be read")
