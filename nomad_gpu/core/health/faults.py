"""Faults, what each covers, and what puts it right. These are stored, like records.py."""

from dataclasses import dataclass, field, replace
from enum import Enum

from nomad_gpu.model import Device, Epoch, Gpu

# The signals: what a fault was noticed by.
CARD_COUNT = "card_count"  # of a GPU that never came up, and so has no Fault
SILENCE = "silence"
FORGOTTEN = "forgotten"
MISSING = "missing"
RESET_REQUIRED = "reset_required"
QUERY_ERRORS = "query_errors"
FABRIC = "fabric"
LINKS = "links"
COMPUTE_MODE = "compute_mode"
FOREIGN_PROCESS = "foreign_process"
OUTLAST_A_RESET = (FABRIC, LINKS)  # it may not have helped, so these must be seen to end
_XID = "xid "  # and its number


def xid_signal(xid: int) -> str:
    return f"{_XID}{xid}"


class Remedy(Enum):
    """The kind of thing that puts a fault right."""

    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"
    INSPECT = "inspect"
    FABRIC = "fabric"
    WAIT = "wait"
    REVIEW = "review"


@dataclass(frozen=True)
class Advice:
    """What an operator is told of a fault. In the tables, {0} is the GPU's index, {1} its UUID."""

    brief: str
    action: str
    clears: str  # when the fault does
    is_command: bool = False  # whether `action` is one to run as it stands


_BY_RESET = "on evidence of a reset, a driver reload or reboot, or `nomad-gpu health clear {0}`"
_BY_DRIVER = "when the driver stops reporting it"
_ADVICE = {
    Remedy.RESET: Advice("needs a reset", "nomad-gpu reset {0}", _BY_RESET, is_command=True),
    Remedy.REBOOT: Advice("needs a reboot", "drain the node, and reboot it", _BY_RESET),
    Remedy.REPLACE: Advice(
        "needs replacing",
        "run NVIDIA's field diagnostic, and replace it",
        _BY_DRIVER,
    ),
    Remedy.INSPECT: Advice(
        "needs inspection", "see dmesg, and check its cables and software", _BY_RESET
    ),
    Remedy.FABRIC: Advice(
        "check the fabric", "check nvidia-fabricmanager and nvidia-imex", _BY_DRIVER
    ),
    Remedy.WAIT: Advice(
        "returns when it answers",
        "see dmesg; if it stays so, reboot",
        "when it answers",
    ),
    Remedy.REVIEW: Advice(
        "run `nomad-gpu health`",
        "look for faults in `nomad-gpu history` and dmesg",
        "on a driver reload or reboot, or `nomad-gpu health clear {0}`",
    ),
}
# For the signals whose remedy is more exact than its kind.
_OWN_ADVICE = {
    MISSING: Advice(
        "run `nomad-gpu health`",
        "look for it with lspci and in dmesg; if it was taken out or replaced, run "
        "`nomad-gpu health clear {1}`",
        "when it is back, or on `nomad-gpu health clear {1}`",
    ),
    LINKS: Advice(
        "run `nomad-gpu health`",
        "see `nvidia-smi nvlink -s -i {0}`, and try `nomad-gpu reset {0}`",
        "when a link is up again",
    ),
    COMPUTE_MODE: Advice(
        "set it to DEFAULT",
        "nvidia-smi -i {0} -c DEFAULT",
        "when the mode changes",
        is_command=True,
    ),
    FOREIGN_PROCESS: Advice(
        "end that process",
        "end that process, or add the GPU to ignored_gpu_ids",
        "when the memory is free",
    ),
}


@dataclass(frozen=True)
class Fault:
    """Something that is wrong with a GPU or one of its GPU instances, until it clears."""

    gpu: str
    signal: str
    reason: str
    remedy: Remedy
    since: float
    epoch: Epoch
    gpu_instance_id: int | None = None
    probation_until: float | None = None  # the signal is gone, but it has flapped
    neighbours: frozenset[int | None] = frozenset()  # the other GPU instances at the time
    spares_jobs: bool = False  # it keeps new work away, but is no evidence against running work
    said_fatal: bool = False  # its Xid counts only because the kernel log called it fatal

    @property
    def key(self) -> str:
        return f"{self.gpu}/{self.gpu_instance_id}/{self.signal}"

    @property
    def xid(self) -> int | None:
        """The Xid that raised it, if one did."""
        return int(self.signal.removeprefix(_XID)) if self.signal.startswith(_XID) else None

    def struck(self, device: Device) -> bool:
        """Whether it is known to be this device's."""
        instance = device.mig.gpu_instance_id if device.mig else None
        return self.gpu == device.gpu.uuid and self.gpu_instance_id in (None, instance)

    def covers(self, device: Device) -> bool:
        """Whether it keeps a device out of service.

        A fault outlives its instance, since the hardware could be in any successor.
        """
        if self.struck(device):
            return True
        is_neighbour = device.mig and device.mig.gpu_instance_id in self.neighbours
        if self.gpu != device.gpu.uuid or is_neighbour:
            return False
        return self.gpu_instance_id not in {mig.gpu_instance_id for mig in device.gpu.mig_devices}

    def advice(self, gpu: Gpu) -> Advice:
        """What to do about it on this GPU, and when it clears."""
        action = self._advice.action.format(gpu.index, gpu.uuid)
        clears = self._advice.clears.format(gpu.index, gpu.uuid)
        return replace(self._advice, action=action, clears=clears)

    @property
    def _advice(self) -> Advice:
        return _OWN_ADVICE.get(self.signal) or _ADVICE[self.remedy]

    def __str__(self) -> str:
        flapped = "it keeps coming back, so the device stays out of service for a while"
        brief = flapped if self.probation_until else self._advice.brief
        return f"{self.reason} ({brief})"


@dataclass(frozen=True)
class GpuHistory:
    """What must be remembered of one GPU to judge its next reading."""

    errors_seen: int = 0  # uncorrectable ones that are accounted for
    explained_until: float = 0.0  # a rise in that count before then belongs to a known event
    explained_for: frozenset[int | None] = frozenset()  # the GPU instances of those events
    relapses: int = 0
    recovered_at: float = 0.0
    counted: bool = True  # False until `errors_seen` has been read: the next count is a baseline
    unregistered_since: float | None = None  # with its fabric
    reset_seen: float | None = None  # the time of the latest `reset` that was taken into account
    epoch: Epoch | None = None
    had_links: bool = False  # at its latest reading, so that they cannot be still in training


@dataclass(frozen=True)
class Health:
    """The faults of all the node's GPUs."""

    faults: tuple[Fault, ...] = ()
    charts: dict[str, GpuHistory] = field(default_factory=dict)  # by the GPU's UUID
    forgotten: bool = False  # the stored faults could not be read
    has_registered: bool = False  # one of them has been registered with a fabric, in any boot

    def of(self, gpu: Gpu) -> list[Fault]:
        return [fault for fault in self.faults if fault.gpu == gpu.uuid]

    def awaits_reset(self, gpu: Gpu) -> bool:
        """Whether all of it is out of service until a reset, which an open handle would block."""
        resets = [f for f in self.of(gpu) if f.remedy is Remedy.RESET and not f.probation_until]
        return bool(resets) and all(any(f.covers(d) for f in resets) for d in gpu.devices)
