"""The table of what each Xid means for the GPU, after the actions in NVIDIA's Xid catalog."""

from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.core.health.faults import Remedy

# The driver counts these among the uncorrectable errors too.
MEMORY_ERRORS = frozenset({48, 94, 95})
OFF_THE_BUS = 79

_FAULTS = {
    46: (Remedy.RESET, "the GPU stopped processing"),
    48: (Remedy.RESET, "double-bit ECC error"),
    54: (Remedy.INSPECT, "auxiliary power is not connected"),
    62: (Remedy.RESET, "a microcontroller halted"),
    64: (Remedy.RESET, "row remapping or page retirement failed"),
    74: (Remedy.RESET, "NVLink error"),
    78: (Remedy.INSPECT, "the vGPU software is incompatible"),
    79: (Remedy.REBOOT, "the GPU fell off the bus"),
    95: (Remedy.RESET, "uncontained ECC error"),
    109: (Remedy.RESET, "a context switch timed out"),
    110: (Remedy.RESET, "security fault"),
    119: (Remedy.RESET, "the GSP firmware timed out"),
    120: (Remedy.RESET, "GSP firmware error"),
    136: (Remedy.RESET, "link training failed"),
    140: (Remedy.RESET, "unrecovered ECC error"),
    143: (Remedy.RESET, "the GPU failed to initialise"),
    151: (Remedy.REBOOT, "key rotation error"),
    155: (Remedy.RESET, "NVLink software-defined error"),
    156: (Remedy.RESET, "a resource was retired"),
    158: (Remedy.RESET, "fatal timeout"),
}
_APPLICATION = {8, 11, 13, 25, 31, 32, 39, 40, 41, 43, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80}
_APPLICATION |= {*range(82, 87), 88, 89, 94, *range(96, 106)}
_HARMLESS = {14, 37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, *range(126, 136)}
_HARMLESS |= {137, 139, 141, 157}
# 144 to 150 are NVLink errors of any severity. A serious one sets the recovery action.
_ACCOMPANYING = {45, *range(144, 151), 154, 171, 172}


def judge(xid: int, policy: HealthPolicy) -> tuple[Remedy | None, str]:
    """The remedy, if it is a fault of the GPU's, and its meaning."""
    if xid in policy.ignore_xids:
        return None, "it is in ignore_xids"
    if xid in _FAULTS:
        return _FAULTS[xid]
    if xid in policy.fatal_xids:
        return Remedy.RESET, "it is in fatal_xids"
    if xid in _APPLICATION:
        return None, "an application's own error"
    if xid in _HARMLESS:
        return None, "it needs no action"
    return None, "it accompanies other signals" if xid in _ACCOMPANYING else "it is unknown"
