"""Checks what cannot be measured on this node, and says why and what that costs."""

import time
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from nomad_gpu.config import Config
from nomad_gpu.core.records import Intent
from nomad_gpu.core.sharing.modes import EXCLUSIVE, is_ignored, share_mode_for
from nomad_gpu.errors import NomadGpuError
from nomad_gpu.model import (
    DEPRECATED,
    FUNCTION_NOT_FOUND,
    GPM_INTERVAL,
    NOT_SUPPORTED,
    Gpu,
    Readings,
    Scan,
)
from nomad_gpu.nvidia.requests import Requests
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.nvidia.session import QUERY_DEADLINE, Session
from nomad_gpu.workflows.doctor.check import Check, Result


class _Cost(Enum):
    """What it costs to be without a figure."""

    UNMEASURED = "holders are never marked idle, and their hours are unmeasured"
    NEVER_IDLE = "holders are never marked idle"
    NOT_TOLD_APART = "holders of shares cannot be told apart for used hours or idleness"
    NOT_SHOWN = ""  # only the figure itself


# By NVML's query: the figure in a user's words, and what it costs to be without it.
_FIGURES = {
    "UtilizationRates": ("utilization", _Cost.UNMEASURED),
    "Gpm": ("utilization of MIG instances", _Cost.UNMEASURED),
    "EncoderUtilization": ("encoder utilization", _Cost.NEVER_IDLE),
    "DecoderUtilization": ("decoder utilization", _Cost.NEVER_IDLE),
    "ProcessUtilization": ("utilization by process", _Cost.NOT_TOLD_APART),
    "MemoryInfo": ("memory use", _Cost.NOT_SHOWN),
    "Temperature": ("temperature", _Cost.NOT_SHOWN),
    "PowerUsage": ("power", _Cost.NOT_SHOWN),
    "TotalEnergyConsumption": ("energy", _Cost.NOT_SHOWN),
    "ClockInfo": ("clocks", _Cost.NOT_SHOWN),
    "FieldValues": ("throttled time", _Cost.NOT_SHOWN),
}
_REASONS = {
    NOT_SUPPORTED: "the driver does not support that here",
    FUNCTION_NOT_FOUND: "the driver has no such call",
    DEPRECATED: "the driver has retired the call",
}
_FIX = "upgrade nomad-gpu or the driver, or else report a bug with `nomad-gpu doctor --report`"


class _Gap(NamedTuple):
    """Why some figures are missing, and what that costs."""

    code: int
    cost: _Cost


def check_readings(scan: Scan, intent: Intent, config: Config) -> Iterator[Check]:
    """One check of the offered GPUs. It warns only if use goes unmeasured, and that is unusual."""
    gpus = [gpu for gpu in scan.gpus if not all(is_ignored(each, config) for each in gpu.devices)]
    gpus = [gpu for gpu in gpus if gpu.uuid not in intent.changing]
    if not gpus or scan.hiding_problem:  # another session would open what is to stay closed
        return
    found: dict[str, list[str]] = defaultdict(list)  # the indexes that each sentence is about
    result = Result.OK
    try:
        with open_only(gpus) as session:
            for gpu in gpus:
                readings = take_readings(session, session.find(gpu))
                gaps = _gaps(gpu, session.ask(QUERY_DEADLINE, Requests.refusals, gpu.uuid), config)
                for sentence in _sentences(gaps, readings):
                    found[sentence].append(str(gpu.index))
                if any(
                    gap.code != NOT_SUPPORTED and gap.cost is not _Cost.NOT_SHOWN for gap in gaps
                ):
                    result = Result.WARN
    except NomadGpuError as error:
        yield Check("readings", Result.WARN, f"they cannot be taken: {error.cause}", _FIX)
        return
    finding = ". ".join(f"GPU {', '.join(indexes)}: {text}" for text, indexes in found.items())
    fix = _FIX if result is Result.WARN else ""
    yield Check("readings", result, finding or "use and idleness can be measured", fix)


def take_readings(session: Session, gpu: Gpu) -> list[Readings]:
    """Asks for every reading of a GPU that the session has read, and returns each device's."""
    while session.ask(QUERY_DEADLINE, Requests.prepare_gpm, gpu.uuid):
        pass
    session.ask(QUERY_DEADLINE, Requests.sample_with_extras, gpu.uuid)
    time.sleep(GPM_INTERVAL)
    sample = session.ask(QUERY_DEADLINE, Requests.sample_with_extras, gpu.uuid)
    session.ask(QUERY_DEADLINE, Requests.process_work, gpu.uuid)
    return [Readings._make(fields) for fields in sample.values()]


def _gaps(gpu: Gpu, refusals: dict[str, int], config: Config) -> dict[_Gap, list[str]]:
    """The missing figures that matter on this GPU."""
    modes = [share_mode_for(each, config) for each in gpu.devices]
    is_shared = any(mode.type != EXCLUSIVE for mode in modes)
    if gpu.mig_enabled or any(mode.mps for mode in modes):  # whatever the query answers there
        refusals = refusals | {"ProcessUtilization": NOT_SUPPORTED}
    gaps = defaultdict(list)
    for query, (figure, cost) in _FIGURES.items():
        if query in refusals and (is_shared or cost is not _Cost.NOT_TOLD_APART):
            gaps[_Gap(refusals[query], cost)].append(figure)
    return gaps


def _sentences(gaps: dict[_Gap, list[str]], readings: list[Readings]) -> Iterator[str]:
    for gap, figures in gaps.items():
        reason = _REASONS.get(gap.code, "the driver's query fails")
        cost = f", so {gap.cost.value}" if gap.cost.value else ""
        yield f"no {' or '.join(figures)}, because {reason}{cost}"
    if stuck := max((each.stuck_percent or 0 for each in readings), default=0):
        yield f"utilization is {stuck}% with no process in sight, which is not counted as use"
