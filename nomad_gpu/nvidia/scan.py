"""Reads every GPU in a fresh session. One GPU's failure never hides the others."""

from collections.abc import Collection

from nomad_gpu.errors import DriverError, NoAnswerError, NomadGpuError
from nomad_gpu.model import Scan
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.session import ATTACH_DEADLINE, QUERY_DEADLINE, START_DEADLINE, Session


def open_and_scan(
    leave: frozenset[int] = frozenset(), awake: Collection[int] = ()
) -> tuple[Session | None, Scan]:
    """The scan, and the session that holds the GPUs it read. An `awake` GPU gets less time."""
    failures: dict[int, str] = {}
    silent: set[int] = set()
    while True:
        try:
            session = Session(QUERY_DEADLINE if awake else START_DEADLINE)
        except NomadGpuError as error:
            return None, Scan(outage=str(error))
        gpus = []
        for index in range(session.gpu_count):
            if index in failures or index in leave:
                continue
            try:
                deadline = QUERY_DEADLINE if index in awake else ATTACH_DEADLINE
                gpus.append(session.read_gpu(index, deadline))
            except DriverError as error:
                failures[index] = str(error)
                if error.is_silence:
                    silent.add(index)
                if isinstance(error, NoAnswerError):
                    break  # the session went with it: start again without this GPU
        else:
            return session, Scan(
                tuple(gpus), failures, None, leave, frozenset(silent), host.epoch()
            )


def scan_once() -> Scan:
    session, scan = open_and_scan()
    if session:
        session.close()
    return scan
