"""Starting and stopping MPS on a device, with the compute mode that goes with it.

A record is written before anything changes and removed after all is undone, so that any later
process can finish the work.
"""

import math
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from nomad_gpu.core.schemes import Scheme
from nomad_gpu.errors import DriverError, RefusedError, StateError
from nomad_gpu.model import Device, Gpu
from nomad_gpu.nvidia import host, mps
from nomad_gpu.nvidia.mps import Daemon
from nomad_gpu.nvidia.session import Session
from nomad_gpu.state import files

_DEFAULT_MODE, _EXCLUSIVE_PROCESS = 0, 3
_VOLTA = 7.0
_WAIT = 3.0


@dataclass(frozen=True)
class Record:
    device: str
    gpu: Gpu
    scheme: Scheme
    earlier_mode: int | None  # None where we leave the compute mode alone
    boot: str


def records(state_dir: str) -> dict[str, Record]:
    found = {}
    for path in sorted(mps.root_folder(state_dir).glob("*/record.json")):
        with suppress(StateError):  # start() writes it again
            if record := files.read(path, Record):
                found[record.device] = record
    return found


def start(state_dir: str, device: Device, scheme: Scheme) -> None:
    daemon, gpu, boot = Daemon(state_dir, device.uuid), device.gpu, host.epoch().boot
    if (gpu.compute_capability or _VOLTA) < _VOLTA:
        raise RefusedError("MPS cannot limit memory on a GPU older than Volta; set mps = false")
    daemon.check()
    known, path = records(state_dir).get(device.uuid), daemon.folder / "record.json"
    if device.mig:
        files.write(path, Record(device.uuid, gpu, scheme, None, boot))
    else:
        with Session() as session:
            index = session.find(gpu).index
            mode = known.earlier_mode if known and known.boot == boot else None
            if mode is None:  # with a daemon and no record, the present mode is our own
                mode = _DEFAULT_MODE if daemon.is_running() else session.compute_mode(index)
            files.write(path, Record(device.uuid, gpu, scheme, mode, boot))
            session.set_compute_mode(index, _EXCLUSIVE_PROCESS)
    if not daemon.is_running():
        with files.explained("prepare", daemon.folder):
            daemon.start()
        if not _soon(daemon.is_running):
            raise DriverError(f"its daemon did not start; see {daemon.folder}/log/control.log")
    set_limits(daemon, device, scheme)


def set_limits(daemon: Daemon, device: Device, scheme: Scheme) -> None:
    """A client's own variables can only lower these. It also shows that the daemon answers."""
    percent = math.ceil(100 / (scheme.replicas or 1))
    daemon.command(f"set_default_active_thread_percentage {percent}")
    if scheme.replicas and (worth := scheme.worth_mib(device)):
        daemon.command(f"set_default_device_pinned_mem_limit 0 {worth}M")


def stop(state_dir: str, record: Record) -> None:
    """Never under a client, which would be killed with it."""
    daemon = Daemon(state_dir, record.device)
    if daemon.is_running():
        if daemon.has_clients():
            raise RefusedError("it still has clients")
        daemon.command("quit")
        if not _soon(lambda: not daemon.is_running()):
            raise DriverError("its daemon does not quit")
    if record.earlier_mode is not None and record.boot == host.epoch().boot:
        with Session() as session:
            gpu = session.find(record.gpu)
            if not gpu.mig_enabled:  # a MIG parent has no compute mode
                session.set_compute_mode(gpu.index, record.earlier_mode)
    shutil.rmtree(daemon.folder, ignore_errors=True)


def stop_all(state_dir: str, test: Callable[[Record], bool]) -> list[Record]:
    """For when no plugin is running to do it."""
    stopped = list(filter(test, records(state_dir).values()))
    for record in stopped:
        try:
            stop(state_dir, record)
        except (RefusedError, DriverError) as error:
            raise RefusedError(f"cannot stop MPS on GPU {record.gpu.index}: {error}") from None
    return stopped


def _soon(test: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _WAIT
    while not test() and time.monotonic() < deadline:
        time.sleep(0.05)
    return test()
