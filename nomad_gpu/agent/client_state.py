"""The tasks that a running Nomad client has in its own database, `state.db`.

A client stores each allocation there before it starts any of its tasks. So this needs neither a
token nor the servers. It is Nomad's private file, and an agent in -dev mode has none.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from nomad_gpu.agent.bolt import BoltError, BoltFile
from nomad_gpu.core.allocations import uuid_in
from nomad_gpu.core.offers.tasks import DeviceTask
from nomad_gpu.errors import StateError
from nomad_gpu.nomad.allocation_answer import AllocationTasks, newest_task_with

_ALLOCATIONS = b"allocations"


class _StoredAllocation(msgspec.Struct):
    """What the client stores for an allocation."""

    Alloc: AllocationTasks


class _StoredTask(msgspec.Struct):
    """What the client stores for a task."""

    State: str = ""


def stored_task_with(ids: Sequence[str], agent_pid: int) -> DeviceTask | None:
    """The task that was last given these ids, if any. Raises StateError if it cannot tell."""
    with _opened(agent_pid) as database:
        return newest_task_with(ids, _allocations_with(database, set(map(uuid_in, ids))))


def devices_of_live_tasks(uuids: Collection[str], agent_pid: int) -> set[str]:
    """Those of the devices whose task has not ended. Raises StateError if it cannot tell."""
    with _opened(agent_pid) as database:
        return {
            grant.uuid
            for allocation in _allocations_with(database, uuids)
            for task, grant in allocation.task_grants()
            if grant.uuid in uuids and not _has_ended(database, allocation.ID, task)
        }


@contextmanager
def _opened(agent_pid: int) -> Iterator[BoltFile]:
    try:
        with _database_of(agent_pid).open("rb") as file:
            yield BoltFile(file.fileno())
    except (OSError, BoltError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StateError(f"cannot read the agent's state.db: {error}") from None


def _allocations_with(database: BoltFile, uuids: Collection[str]) -> list[AllocationTasks]:
    found = []
    for allocation_id in database.keys(_ALLOCATIONS):
        stored = database.value(_ALLOCATIONS, allocation_id, b"alloc")
        if stored and any(uuid.encode() in stored for uuid in uuids):
            found.append(msgspec.msgpack.decode(stored, type=_StoredAllocation).Alloc)
    return found


def _has_ended(database: BoltFile, allocation_id: str, task: str) -> bool:
    path = _ALLOCATIONS, allocation_id.encode(), f"task-{task}".encode(), b"task_state"
    stored = database.value(*path)
    return stored is not None and msgspec.msgpack.decode(stored, type=_StoredTask).State == "dead"


def _database_of(agent_pid: int) -> Path:
    """The agent's own link to the file, which spares us from working out its data_dir."""
    for link in Path(f"/proc/{agent_pid}/fd").iterdir():
        with suppress(OSError):
            if link.readlink().name == "state.db":
                return link
    raise StateError("the agent has no state.db open")
