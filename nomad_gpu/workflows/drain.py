"""Empties GPUs: cordon, move the allocations, and have the plugin let go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.records import Memory
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.model import Gpu
from nomad_gpu.nomad.acl import require_every_namespace
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows.cordon import cordon
from nomad_gpu.workflows.local_node import Site
from nomad_gpu.workflows.migrate import Mover, users_of


@dataclass(frozen=True)
class Pace:
    seconds: float
    confirm: Callable[[Sequence[Allocation]], None] = lambda allocations: None  # raises to refuse
    force: bool = False  # go on even if Nomad cannot say what is running
    unattended: bool = False
    still_wanted: Callable[[], bool] = lambda: True
    may_stop: bool = True  # if not, an allocation that turns up calls the work off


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
    nomad = reach(site, memory)
    nomad.require_all(pace.force)
    if users := [each for each in users_on(nomad, memory, gpus) if each.stoppable]:
        pace.confirm(users)
    cordon(site.store, gpus, reason)
    site.report(f"Cordoned {names_of(gpus)}")
    why = f"draining {names_of(gpus)}" + (f" ({reason})" if reason else "")
    empty(site, nomad, memory, gpus, why, pace)
    if nomad.problem:
        raise RefusedError(
            f"{names_of(gpus)} is cordoned and the plugin has let go of it, but allocations may "
            f"remain: {nomad.problem}"
        )


def names_of(gpus: Sequence[Gpu]) -> str:
    return "GPU " + ", ".join(str(gpu.index) for gpu in gpus)


def users_on(nomad: Reach, memory: Memory, gpus: Sequence[Gpu]) -> list[Allocation]:
    return users_of(nomad.node, memory.uuids_of(gpus)) if nomad.node else []


def empty(
    site: Site, nomad: Reach, memory: Memory, gpus: Sequence[Gpu], why: str, pace: Pace
) -> None:
    """Moves the allocations off GPUs that are cordoned, and has the plugin close them."""
    uuids = {gpu.uuid for gpu in gpus}

    def still_wanted() -> bool:
        return site.store.read_state().cordons.keys() >= uuids and pace.still_wanted()

    if nomad.node:
        # MIG devices that appear from here on are cordoned from their birth.
        devices = memory.uuids_of(gpus)
        mover = Mover(site, nomad.node, devices, Cause.DRAIN, why, pace.seconds, pace.unattended)
        mover.run(still_wanted, pace.may_stop)
    with site.store.edit() as state:
        for uuid in state.cordons.keys() & uuids:
            state.cordons[uuid] = replace(state.cordons[uuid], released=True)
    site.await_plugin(released=uuids)
