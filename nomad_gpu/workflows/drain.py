"""Empties GPUs: cordon, move the allocations, and have the plugin let go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.records import Observed
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.model import Gpu
from nomad_gpu.nomad.acl import require_every_namespace
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows.cordon import cordon
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.migrate import Migration, users_of


@dataclass(frozen=True)
class Pace:
    seconds: float
    confirm: Callable[[Sequence[Allocation]], None] = lambda allocations: None  # raises to refuse
    force: bool = False  # go on even if Nomad cannot say what is running
    unattended: bool = False
    still_wanted: Callable[[], bool] = lambda: True
    may_stop: bool = True  # if not, an allocation that turns up calls the work off


@dataclass(frozen=True)
class NomadAccessResult:
    """How much of Nomad can be seen from here."""

    node: NomadNode | None
    problem: str = ""  # why some allocations may be unknown

    def require_all(self, force: bool) -> None:
        if self.problem and not force:
            raise RefusedError(
                f"cannot tell which allocations use the GPU: {self.problem}. "
                "Nothing was changed; --force goes on regardless"
            )


def check_nomad_access(local: LocalNode, observed: Observed) -> NomadAccessResult:
    node = None
    try:
        node = local.node(observed)
        require_every_namespace(local.http)
    except NomadError as error:
        return NomadAccessResult(node, str(error))
    return NomadAccessResult(node)


def drain(
    local: LocalNode, observed: Observed, gpus: Sequence[Gpu], reason: str | None, pace: Pace
) -> None:
    nomad = check_nomad_access(local, observed)
    nomad.require_all(pace.force)
    if users := [each for each in users_on(nomad, observed, gpus) if each.stoppable]:
        pace.confirm(users)
    cordon(local.store, gpus, reason)
    local.report(f"Cordoned {names_of(gpus)}")
    why = f"draining {names_of(gpus)}" + (f" ({reason})" if reason else "")
    empty(local, nomad, observed, gpus, why, pace)
    if nomad.problem:
        raise RefusedError(
            f"{names_of(gpus)} is cordoned and the plugin has let go of it, but allocations may "
            f"remain: {nomad.problem}"
        )


def names_of(gpus: Sequence[Gpu]) -> str:
    return "GPU " + ", ".join(str(gpu.index) for gpu in gpus)


def users_on(nomad: NomadAccessResult, observed: Observed, gpus: Sequence[Gpu]) -> list[Allocation]:
    return users_of(nomad.node, observed.uuids_of(gpus)) if nomad.node else []


def empty(
    local: LocalNode,
    nomad: NomadAccessResult,
    observed: Observed,
    gpus: Sequence[Gpu],
    why: str,
    pace: Pace,
) -> None:
    """Moves the allocations off GPUs that are cordoned, and has the plugin close them."""
    uuids = {gpu.uuid for gpu in gpus}

    def still_wanted() -> bool:
        return local.store.read_intent().cordons.keys() >= uuids and pace.still_wanted()

    if nomad.node:
        # MIG devices that appear from here on are cordoned from their birth.
        devices = observed.uuids_of(gpus)
        migration = Migration(
            local, nomad.node, devices, Cause.DRAIN, why, pace.seconds, pace.unattended
        )
        migration.run(still_wanted, pace.may_stop)
    with local.store.edit_intent() as intent:
        for uuid in intent.cordons.keys() & uuids:
            intent.cordons[uuid] = replace(intent.cordons[uuid], released=True)
    local.await_plugin(released=uuids)
