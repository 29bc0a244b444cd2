"""Empties GPUs: cordon, move the allocations, and have the plugin let go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.records import Memory
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.model import Gpu
from nomad_gpu.nomad.access import require_every_namespace
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.ops.cordons import cordon
from nomad_gpu.ops.mover import Mover, users_of
from nomad_gpu.ops.site import Site


@dataclass(frozen=True)
class Pace:
    seconds: float
    confirm: Callable[[Sequence[Allocation]], None] = lambda allocations: None  # raises to refuse
    force: bool = False  # go on even if Nomad cannot say what is running
    unattended: bool = False
    still_wanted: Callable[[], bool] = lambda: True


@dataclass(frozen=True)
class Reach:
    """How much of Nomad can be seen from here."""

    node: NomadNode | None
    problem: str = ""  # why some allocations may be unknown

    def require_all(self, force: bool) -> None:
        if self.problem and not force:
            raise RefusedError(
                f"cannot tell which allocations use the GPU: {self.problem}. "
                "Nothing was changed; --force goes on regardless"
            )


def reach(site: Site, memory: Memory) -> Reach:
    node = None
    try:
        node = site.node(memory)
        require_every_namespace(site.http)
    except NomadError as error:
        return Reach(node, str(error))
    return Reach(node)


def drain(site: Site, memory: Memory, gpus: Sequence[Gpu], reason: str | None, pace: Pace) -> None:
    nomad, uuids = reach(site, memory), memory.uuids_of(gpus)
    nomad.require_all(pace.force)
    if nomad.node and (users := [a for a in users_of(nomad.node, uuids) if a.stoppable]):
        pace.confirm(users)
    cordon(site.store, gpus, reason)
    names = "GPU " + ", ".join(str(gpu.index) for gpu in gpus)
    site.report(f"Cordoned {names}")

    def still_cordoned() -> bool:
        return site.store.read_state().cordons.keys() >= {gpu.uuid for gpu in gpus}

    if nomad.node:
        # MIG devices that appear from here on are cordoned from their birth.
        why = f"draining {names}" + (f" ({reason})" if reason else "")
        mover = Mover(site, nomad.node, uuids, Cause.DRAIN, why, pace.seconds, pace.unattended)
        mover.run(still_cordoned)
    with site.store.edit() as state:
        for uuid in state.cordons.keys() & {gpu.uuid for gpu in gpus}:
            state.cordons[uuid] = replace(state.cordons[uuid], released=True)
    site.await_plugin(released=[gpu.uuid for gpu in gpus])
    if nomad.problem:
        raise RefusedError(
            f"{names} is cordoned and the plugin has let go of it, but allocations may remain: "
            f"{nomad.problem}"
        )
