"""The contents of state_dir. Losing a file never lifts a cordon unnoticed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from nomad_gpu.core.records import Memory, State, Status
from nomad_gpu.errors import StateError
from nomad_gpu.state import files
from nomad_gpu.state.files import DamagedError
from nomad_gpu.state.history import History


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
        self.warnings: list[str] = []  # about the latest read_state()
        self._state = self.folder / "state.json"
        self._spare = self.folder / "state.spare.json"

    def stamp(self) -> object:
        """Changes whenever the state does."""
        with suppress(OSError):
            stat = self._state.stat()
            return stat.st_ino, stat.st_mtime_ns, stat.st_size
        return None

    def read_state(self) -> State:
        damage: list[str] = []
        for path in (self._state, self._spare):
            try:
                if state := files.read(path, State):
                    self.warnings = [f"{each}; using {path.name}" for each in damage]
                    return with_stalls(state)
            except DamagedError as error:
                damage.append(str(error))
        self.warnings = damage
        if not damage:
            return State()
        return State(lost="the stored cordons are damaged; run `nomad-gpu uncordon all` to go on")

    @contextmanager
    def edit(self) -> Iterator[State]:
        with files.locked(self.folder / "state.lock"):
            state = self.read_state()
            yield state
            state.revision += 1
            files.write(self._state, state)
            try:
                files.write(self._spare, state)
            except StateError:
                self._spare.unlink(missing_ok=True)  # an old copy could lack a cordon

    def repartitioning(self) -> AbstractContextManager[None]:
        busy = "another re-partition is running on this node; wait for it to end"
        return files.locked(self.folder / "mig.lock", busy)

    def read_memory(self) -> Memory:
        return files.read(self.folder / "memory.json", Memory) or Memory()

    def write_memory(self, memory: Memory) -> None:
        files.write(self.folder / "memory.json", memory)

    def read_status(self) -> Status | None:
        """None unless the plugin is running."""
        with suppress(DamagedError):
            status = files.read(self.folder / "status.json", Status)
            if status and status.started == process_identity(status.pid):
                return status
        return None

    def write_status(self, status: Status) -> None:
        files.write(self.folder / "status.json", status)
