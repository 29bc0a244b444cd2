"""Warnings about GPUs that stay in service: they are slow, or the driver limits a feature."""

from collections.abc import Iterator, Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.health.faults import FABRIC
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.sharing.modes import EXCLUSIVE, is_ignored, share_mode_for
from nomad_gpu.errors import Problem
from nomad_gpu.model import CUDA_NOT_READY, CUDA_STARTS, RECOVER_IMEX, Gpu, Vitals

# The oldest driver branch for each feature.
OLDEST_DRIVER = 450
OLDEST_FOR_LAYOUTS = 470
OLDEST_FOR_MPS = 495
OLDEST_FOR_MPS_ACROSS_USERS = 555


def too_old(gpu: Gpu, oldest: int, feature: str) -> str:
    """Why the driver cannot give a feature. Nothing if it can, or does not tell its version."""
    if gpu.driver_branch is None or gpu.driver_branch >= oldest:
        return ""
    return f"{feature} needs driver R{oldest} or newer, and this is {gpu.driver_version}"


def cautions(cards: Sequence[KnownGpu], config: Config) -> list[Problem]:
    found = (caution for card in cards for caution in cautions_of(card, config))
    return list(dict.fromkeys(found))


def cautions_of(card: KnownGpu, config: Config) -> Iterator[Problem]:
    gpu = card.gpu
    offered = [device for device in gpu.devices if not is_ignored(device, config)]
    if card.problem or not offered:
        return
    name, modes = f"GPU {gpu.index}", [share_mode_for(device, config) for device in offered]
    if gpu.vitals.power_brake:
        fix = "check the node's power supplies"
        yield Problem(f"{name} is slowed down by its power brake", fix)
    if gpu.vitals.remap_pending:
        fix = f"run `nomad-gpu reset {gpu.index}` when it suits"
        yield Problem(f"{name} has a row remap pending, which takes effect at a reset", fix)
    if FABRIC not in config.health.ignore_signals and (trouble := _of_fabric(gpu.vitals)):
        yield Problem(f"{name} {trouble}", "check nvidia-fabricmanager")
    if gpu.vitals.recovery_action == RECOVER_IMEX:
        cause = "the driver asks for a recovery of the IMEX domain, so nodes cannot share memory"
        yield Problem(cause, "check nvidia-imex")
    if gpu.vitals.unlicensed:
        fix = "check nvidia-gridd"
        yield Problem(f"{name} is a vGPU without a licence, and so is slowed down", fix)
    if gpu.process_problem and any(mode.type != EXCLUSIVE for mode in modes):
        yield Problem(f"the budgets of the shares of {name} are not checked: {gpu.process_problem}")
    if cause := too_old(gpu, OLDEST_DRIVER, "nomad-gpu"):
        yield Problem(cause, "upgrade it")
    if any(mode.mps for mode in modes) and not too_old(gpu, OLDEST_FOR_MPS, "MPS"):
        feature = "MPS for tasks of different users at once"
        if cause := too_old(gpu, OLDEST_FOR_MPS_ACROSS_USERS, feature):
            yield Problem(cause, "upgrade it, or run the tasks as one user")


def _of_fabric(vitals: Vitals) -> str:
    """The rest of a sentence about a GPU whose fabric is in doubt. Nothing if it is not."""
    if vitals.fabric_error:
        return f"could not register with its NVLink fabric (NVML error {vitals.fabric_error})"
    if vitals.fabric_pending and vitals.cuda_start == CUDA_STARTS:
        return "is not registered with its NVLink fabric: CUDA starts, but may not use NVLink"
    if vitals.fabric_pending and vitals.cuda_start != CUDA_NOT_READY:  # which is a fault
        return "is not registered with its NVLink fabric, so CUDA may fail to start"
    return "has less than its NVLink fabric's full bandwidth" if vitals.fabric_degraded else ""


def xid_gaps(
    cards: Sequence[KnownGpu], log_problem: str, events_fail: bool = False
) -> list[Problem]:
    """Which Xids go unnoticed, given why the kernel log cannot be read."""
    if not log_problem:
        return []
    readable = [card.gpu for card in cards if not card.problem]
    deaf = [str(gpu.index) for gpu in readable if events_fail or gpu.sends_xids is False]
    if deaf:
        cause = (
            f"no Xid of GPU {', '.join(deaf)} can be noticed: the driver sends no events, "
            f"and {log_problem}"
        )
    else:
        cause = f"some Xids are missed, such as 119 before driver R570: {log_problem}"
    return [Problem(cause, "run as root, with access to /dev/kmsg")]
