"""The contents of state_dir. Losing a file never lifts a cordon or a fault unnoticed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from nomad_gpu.core.faults import Health
from nomad_gpu.core.records import Memory, State, Status
from nomad_gpu.errors import StateError
from nomad_gpu.state import files
from nomad_gpu.state.files import DamagedError
from nomad_gpu.state.history import History

T = TypeVar("T")


def _spare(path: Path) -> Path:
    return path.with_suffix(".spare.json")


def process_identity(pid: int) -> str:
    """The boot and the start time of a live process, or nothing."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return "" if fields[0] == "Z" else f"{boot}/{fields[19]}"
    return ""


def with_stalls(state: State) -> State:
    """Marks the re-partitions whose run has ended or was killed."""
    changes = {
        uuid: replace(
            change, stalled=bool(change.note) or change.started != process_identity(change.pid)
        )
        for uuid, change in state.changes.items()
    }
    return state if changes == state.changes else replace(state, changes=changes)


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.history = History(self.folder / "history.jsonl")
        self.warnings: list[str] = []  # about the latest read
        self._state = self.folder / "state.json"
        self._memory = self.folder / "memory.json"

    def stamp(self) -> object:
        """Changes whenever the state does."""
        with suppress(OSError):
            stat = self._state.stat()
            return stat.st_ino, stat.st_mtime_ns, stat.st_size
        return None

    def read_state(self) -> State:
        lost = State(lost="the stored cordons are damaged; run `nomad-gpu uncordon all` to go on")
        return with_stalls(self._read(self._state, lost) or State())

    def _read(self, path: Path, if_damaged: T) -> T | None:
        damage: list[str] = []
        for copy in (path, _spare(path)):
            try:
                if contents := files.read(copy, type(if_damaged)):
                    self.warnings = [f"{each}; using {copy.name}" for each in damage]
                    return contents
            except DamagedError as error:
                damage.append(str(error))
        self.warnings = damage
        return if_damaged if damage else None

    def _write_twice(self, path: Path, contents: object) -> None:
        files.write(path, contents)
        try:
            files.write(_spare(path), contents)
        except StateError:
            _spare(path).unlink(missing_ok=True)  # an old copy could lack a cordon or a fault

    @contextmanager
    def edit(self) -> Iterator[State]:
        with files.locked(self.folder / "state.lock"):
            state = self.read_state()
            yield state
            state.revision += 1
            self._write_twice(self._state, state)

    def repartitioning(self) -> AbstractContextManager[None]:
        busy = "another re-partition is running on this node; wait for it to end"
        return files.locked(self.folder / "mig.lock", busy)

    def read_memory(self) -> Memory:
        return self._read(self._memory, Memory(health=Health(forgotten=True))) or Memory()

    def write_memory(self, memory: Memory, with_spare: bool = True) -> None:
        (self._write_twice if with_spare else files.write)(self._memory, memory)

    def read_status(self) -> Status | None:
        """None unless the plugin is running."""
        with suppress(DamagedError):
            status = files.read(self.folder / "status.json", Status)
            if status and status.started == process_identity(status.pid):
                return status
        return None

    def write_status(self, status: Status) -> None:
        files.write(self.folder / "status.json", status)
