"""Starting and stopping MPS on a device, with the compute mode that goes with it.

A record is written before anything changes and removed after all is undone, so that any later
process can finish the work.
"""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from nomad_gpu.core.health.cautions import OLDEST_FOR_MPS, too_old
from nomad_gpu.core.records import MpsStatus
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.errors import DriverError, NotListedError, RefusedError, StateError
from nomad_gpu.model import (
    DEFAULT_MODE,
    EXCLUSIVE_PROCESS,
    GPU_IS_LOST,
    RESET_REQUIRED,
    UNKNOWN_ERROR,
    Device,
    Gpu,
)
from nomad_gpu.nvidia import driver_files, mps_control
from nomad_gpu.nvidia.mps_control import Daemon
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.state import files
from nomad_gpu.waiting import wait_for

_VOLTA = 7.0
_BEYOND_REACH = (GPU_IS_LOST, RESET_REQUIRED, UNKNOWN_ERROR)
_WAIT = 3.0


@dataclass(frozen=True)
class Record:
    """What is needed to undo the start of one device's daemon. It is stored, like records.py."""

    device: str
    gpu: Gpu
    scheme: ShareMode
    earlier_mode: int | None  # None where we leave the compute mode alone
    boot: str


def records(state_dir: str) -> dict[str, Record]:
    found = {}
    for path in sorted(mps_control.root_folder(state_dir).glob("*/record.json")):
        with suppress(StateError):  # start() writes it again
            if record := files.read(path, Record):
                found[record.device] = record
    return found


def statuses(state_dir: str) -> dict[str, MpsStatus]:
    """The daemons that an earlier plugin left, by device. It runs no program, so is quick."""
    found = {}
    for uuid, record in records(state_dir).items():
        problem = "" if Daemon(state_dir, uuid).is_running() else "MPS is not running"
        found[uuid] = MpsStatus(record.gpu.uuid, record.scheme, problem)
    return found


def check(state_dir: str, device: Device) -> None:
    """Raises whatever is known beforehand to keep MPS from starting on a device."""
    if (device.gpu.compute_capability or _VOLTA) < _VOLTA:
        raise RefusedError(
            "MPS cannot limit memory on a GPU older than Volta", fix="set mps = false"
        )
    if reason := too_old(device.gpu, OLDEST_FOR_MPS, "limiting memory under MPS"):
        raise RefusedError(reason, fix="upgrade it, or set mps = false")
    Daemon(state_dir, device.uuid).check()


def start(state_dir: str, device: Device, share_mode: ShareMode) -> None:
    """Starts a daemon. The compute mode changes last, so a failure leaves the GPU as it was."""
    check(state_dir, device)
    daemon, boot = Daemon(state_dir, device.uuid), driver_files.epoch().boot
    known, was_running = records(state_dir).get(device.uuid), daemon.is_running()
    mode = known.earlier_mode if known and known.boot == boot else None
    if was_running and known is None and not device.mig:
        mode = DEFAULT_MODE  # with a daemon and no record, the present mode is our own
    record = _saved(daemon, Record(device.uuid, device.gpu, share_mode, mode, boot))
    daemon.trim_logs()
    try:
        if not was_running:
            _start_daemon(daemon)
        daemon.set_limits(*_limits(device, share_mode))
    except DriverError:
        if not daemon.is_running():
            _restore_mode(record)
            _saved(daemon, replace(record, earlier_mode=None))
        raise
    if not device.mig:
        with open_only([device.gpu]) as session:
            uuid = session.find(device.gpu).uuid
            if mode is None:
                _saved(daemon, replace(record, earlier_mode=session.compute_mode(uuid)))
            session.set_compute_mode(uuid, EXCLUSIVE_PROCESS)


def _saved(daemon: Daemon, record: Record) -> Record:
    files.write(daemon.folder / "record.json", record)
    return record


def _start_daemon(daemon: Daemon) -> None:
    with files.explained("prepare", daemon.folder):
        daemon.start()
    if not wait_for(daemon.is_running, _WAIT):
        raise DriverError("its daemon did not start", fix=f"see {daemon.folder}/log/control.log")


def keep_up(daemon: Daemon, device: Device, share_mode: ShareMode) -> None:
    """Raises unless a running daemon answers, and has its limits."""
    daemon.trim_logs()
    if not daemon.has_limits(*_limits(device, share_mode)):
        daemon.set_limits(*_limits(device, share_mode))


def _limits(device: Device, share_mode: ShareMode) -> tuple[int, int | None]:
    """The percentage of threads and the MiB. A client's own variables can only lower these."""
    if share_mode.replicas:
        return share_mode.thread_percentage(device, 1), share_mode.worth_mib(device)
    return 100, None


def _restore_mode(record: Record) -> None:
    if record.earlier_mode is not None and record.boot == driver_files.epoch().boot:
        with open_only([record.gpu]) as session:
            if not session.find(record.gpu).mig_enabled:  # a MIG parent has no compute mode
                session.set_compute_mode(record.gpu.uuid, record.earlier_mode)


def stop(state_dir: str, record: Record) -> Record | None:
    """Stops a daemon, unless it has a client, which would be killed with it.

    Returns the record if that has to stay, because the GPU could not take its earlier mode.
    """
    daemon = Daemon(state_dir, record.device)
    if daemon.is_running():
        if daemon.has_clients():
            raise RefusedError("it still has clients")
        daemon.command("quit")
        if not wait_for(lambda: not daemon.is_running(), _WAIT):
            raise DriverError("its daemon does not quit")
    try:
        _restore_mode(record)
    except NotListedError:
        pass
    except DriverError as error:
        # A GPU that needs a reset takes no mode, and trying again would block that reset.
        if error.code in _BEYOND_REACH:
            return record  # it keeps the earlier mode for the next start or stop
        raise
    shutil.rmtree(daemon.folder, ignore_errors=True)
    return None


def stop_all(state_dir: str, test: Callable[[Record], bool]) -> list[Record]:
    """Stops the daemons that pass a test, for when no plugin is running to do it."""
    stopped = list(filter(test, records(state_dir).values()))
    for record in stopped:
        try:
            stop(state_dir, record)
        except (RefusedError, DriverError) as error:
            raise RefusedError(f"cannot stop MPS on GPU {record.gpu.index}: {error}") from None
    return stopped
