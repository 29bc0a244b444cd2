"""What is checked before a GPU is reset, and after."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.health import conditions, xids
from nomad_gpu.core.health.faults import Remedy
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.numbering import pci_address
from nomad_gpu.core.records import Observed
from nomad_gpu.errors import DriverError, Problem, RefusedError
from nomad_gpu.model import RESET_REQUIRED, Gpu
from nomad_gpu.nvidia import driver_files, open_gpus, smi
from nomad_gpu.nvidia.kernel_log import LoggedXid
from nomad_gpu.nvidia.scan import open_only, read_again
from nomad_gpu.paths import simulator_folder
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.mig_plan import in_the_way

DRM_BLOCKS = Problem(
    "the nvidia_drm module holds the GPUs, which blocks a reset", "run `modprobe -r nvidia_drm`"
)

_FIRMWARE_TIMEOUT = 119  # an Xid
_ANSWER_WAIT = 30.0  # for a GPU to answer again afterwards


def require_possible(cards: Sequence[KnownGpu]) -> None:
    """Raises if this process cannot reset these GPUs at all."""
    smi.program()
    if os.geteuid() != 0 and not simulator_folder():
        raise RefusedError("only root can reset a GPU", fix="run this as root")
    for card in cards:
        if card.unlisted:
            raise RefusedError(
                f"{card.name} cannot be reset: {card.problem}", fix="reboot the node"
            )


def require_unblocked(
    local: LocalNode, cards: Sequence[KnownGpu], users: Sequence[Allocation]
) -> None:
    """Refuses before any job is stopped for a reset that could not happen."""
    unchanged = "Nothing was changed"
    if driver_files.drm_has_gpus_open():
        raise RefusedError(DRM_BLOCKS.cause, fix=f"{DRM_BLOCKS.fix}. {unchanged}")
    for card in cards:
        pids = set(open_gpus.pids_with_open(card.gpu))
        if not card.problem:
            with suppress(DriverError), open_only([card.gpu]) as session:
                pids |= {each.pid for each in session.processes(session.find(card.gpu).uuid)}
        if names := ", ".join(in_the_way(local, sorted(pids), users)):
            raise RefusedError(
                f"{card.name} is in use by {names}, which blocks a reset",
                fix=f"end that. {unchanged}",
            )


def blockers(gpu: Gpu) -> str:
    """What may have blocked a reset, as sentences to append to its error."""
    open_by = open_gpus.open_by(gpu)
    text = f". It is held open by {', '.join(open_by)}, which must end first" if open_by else ""
    return f"{text}. Also, {DRM_BLOCKS}" if driver_files.drm_has_gpus_open() else text


def read_if_sound(card: KnownGpu) -> Gpu | None:
    """The GPU as it is now, unless it is in such trouble that its layout cannot be believed."""
    if card.silent:
        return None
    try:
        gpu = read_again(card.gpu)
    except DriverError:
        return None
    in_trouble = gpu.vitals.reset_required or (card.answered and not gpu.vitals.answering)
    return None if in_trouble or gpu.mode_guessed or not gpu.partitions_known else gpu


def require_clean_answers(card: KnownGpu) -> None:
    """Raises unless the GPU is back, and shows no sign of a fault."""
    gpu = _await_answer(card)
    for sign in (each for each in conditions.of_hardware(KnownGpu(gpu)) if each.present):
        next_step = "it needs replacing" if sign.remedy is Remedy.REPLACE else "try a reboot"
        raise DriverError(f"the reset did not help, as {sign.reason}", fix=next_step)
    if set(gpu.vitals.erring) & set(card.answered):
        raise DriverError("the reset did not help, as queries still fail", fix="try a reboot")
    if gpu.mig_pending:
        raise DriverError("its new MIG mode is still not active after the reset", fix="reboot")


def _await_answer(card: KnownGpu) -> Gpu:
    deadline = time.monotonic() + _ANSWER_WAIT
    while True:
        try:
            return read_again(card.gpu)
        except DriverError as error:
            if error.code == RESET_REQUIRED or time.monotonic() >= deadline:
                raise error.within("it cannot be read after the reset") from None
        time.sleep(1)


def require_no_xids(
    card: KnownGpu,
    observed: Observed,
    during: Sequence[LoggedXid],
    after: Sequence[LoggedXid],
    policy: HealthPolicy,
) -> None:
    """Raises if the GPU logged a serious Xid.

    While it is being reset, a broken GPU may repeat its Xids, and its firmware may time out.
    """
    known = {fault.xid for fault in observed.health.of(card.gpu)} | {_FIRMWARE_TIMEOUT}
    for each in [*(each for each in during if each.xid not in known), *after]:
        # A reset takes the links down, which the driver may call fatal.
        remedy, meaning = xids.judge(each.xid, policy, each.says_fatal and each in after)
        if remedy and each.address == pci_address(card.gpu.pci_bus_id):
            raise DriverError(f"the reset did not help, as Xid {each.xid} followed: {meaning}")
