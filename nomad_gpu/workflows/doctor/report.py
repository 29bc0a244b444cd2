"""Makes the file of `doctor --report`, by recording the driver's answers. It only reads."""

import platform
from collections.abc import Collection
from contextlib import suppress
from importlib.metadata import version

from nomad_gpu import __version__
from nomad_gpu.errors import CannotHideError, DriverError
from nomad_gpu.model import Gpu
from nomad_gpu.nvidia import driver_files, gpu_list
from nomad_gpu.nvidia.session import Session
from nomad_gpu.sim.nvml.codes import Code
from nomad_gpu.sim.nvml.recording import Recording
from nomad_gpu.sim.report import FORMAT, Report, anonymous
from nomad_gpu.workflows.doctor.readings import take_readings
from nomad_gpu.workflows.local_node import LocalNode


def make_report(closed: Collection[int] = ()) -> bytes:
    """The report's JSON. It leaves out the GPUs with the minor numbers in `closed`, if it can."""
    recording, seen = Recording(), list[Gpu]()
    try:
        with Session(closed, recording=0) as session:
            count, recording.answers = session.gpu_count, session.recorded()
    except CannotHideError:
        return make_report()
    except DriverError as error:
        count, recording.start_error = 0, error.code or Code.TIMEOUT
    for position in range(count):  # a session each, so that one that hangs takes no other's answers
        try:
            with Session(closed, recording=position) as session:
                _ask_everything(session, position, seen)
                recording.answers += session.recorded()
        except DriverError:
            recording.hung.append(position)
            seen = [gpu for gpu in seen if gpu.index != position]
    versions = {
        "nomad-gpu": __version__,
        "nvidia-ml-py": version("nvidia-ml-py"),
        "machine": platform.machine(),
    }
    return anonymous(Report(FORMAT, versions, driver_files.system_memory_mib()[0], recording, seen))


def _ask_everything(session: Session, position: int, seen: list[Gpu]) -> None:
    """Makes each query of one GPU. An error is an answer, but after a hang the next one raises."""
    with suppress(DriverError):
        session.identify(position)
        seen.append(gpu := session.read_gpu(position))
        take_readings(session, gpu)
        session.processes(gpu.uuid)
        if gpu.mig_capable:
            session.profiles(gpu.uuid)


def closed_minors(local: LocalNode) -> set[int]:
    """The minor numbers of the GPUs that are drained, ignored or waiting for a reset."""
    stored, intent = local.store.read_observed(), local.store.read_intent()
    closing = local.closing(stored, intent, local.store.read_status())
    located = gpu_list.locate(stored.cards, gpu_list.read_list(), driver_files.epoch())
    return {g.minor for g in located.values() if g.uuid in closing.all and g.minor is not None}
