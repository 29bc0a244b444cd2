"""Reads every GPU in a fresh session. One GPU's failure never hides the others."""

from nomad_gpu.errors import DriverError, HungError, NoAnswerError, NomadGpuError
from nomad_gpu.model import Scan
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.session import Session


def open_and_scan(leave: frozenset[int] = frozenset()) -> tuple[Session | None, Scan]:
    """The scan, and the session that holds the GPUs it read."""
    failures: dict[int, str] = {}
    hung: set[int] = set()
    while True:
        try:
            session = Session()
        except NomadGpuError as error:
            return None, Scan(outage=str(error))
        gpus = []
        for index in range(session.gpu_count):
            if index in failures or index in leave:
                continue
            try:
                gpus.append(session.read_gpu(index))
            except DriverError as error:
                failures[index] = str(error)
                if isinstance(error, HungError):
                    hung.add(index)
                if isinstance(error, NoAnswerError):
                    break  # the session went with it: start again without this GPU
        else:
            return session, Scan(tuple(gpus), failures, None, leave, frozenset(hung), host.epoch())


def scan_once() -> Scan:
    session, scan = open_and_scan()
    if session:
        session.close()
    return scan
