"""Takes down everything that the plugin asks of the driver, by asking it. This only reads."""

import platform
from contextlib import suppress
from importlib.metadata import version

from nomad_gpu import __version__
from nomad_gpu.errors import DriverError
from nomad_gpu.model import Gpu
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.session import Session
from nomad_gpu.sim.answers import Recording
from nomad_gpu.sim.codes import Code
from nomad_gpu.sim.report import FORMAT, Report, anonymous


def make_report() -> bytes:
    recording, seen = Recording(), list[Gpu]()
    try:
        with Session(recording=0) as session:
            count, recording.answers = session.gpu_count, session.recorded()
    except DriverError as error:
        count, recording.start_error = 0, error.code or Code.TIMEOUT
    for index in range(count):  # a session each, so that one that hangs takes no other's answers
        try:
            with Session(recording=index) as session:
                _ask_everything(session, index, seen)
                recording.answers += session.recorded()
        except DriverError:
            recording.hung.append(index)
            seen = [gpu for gpu in seen if gpu.index != index]
    versions = {
        "nomad-gpu": __version__,
        "nvidia-ml-py": version("nvidia-ml-py"),
        "machine": platform.machine(),
    }
    return anonymous(Report(FORMAT, versions, host.system_memory_mib()[0], recording, seen))


def _ask_everything(session: Session, index: int, seen: list[Gpu]) -> None:
    """An error is an answer too. After a hang, the session's next request raises."""
    with suppress(DriverError):
        seen.append(gpu := session.read_gpu(index))
        session.sample(index)
        session.processes(index)
        if gpu.mig_capable:
            session.profiles(index)
        session.compute_mode(index)
