"""The table of what each Xid means for the GPU, after the actions in NVIDIA's Xid catalog."""

from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.core.health.faults import Remedy

# The driver counts these among the uncorrectable errors too.
MEMORY_ERRORS = frozenset({48, 94, 95})
DOUBLE_BIT_ERROR, OFF_THE_BUS = 48, 79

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
    167: (Remedy.RESET, "fatal PCIe timeout"),
    169: (Remedy.RESET, "the SEC2 microcontroller halted"),
    173: (Remedy.RESET, "the C2C link to the CPU failed"),
    175: (Remedy.RESET, "memory subsystem error"),
}
_APPLICATION = {8, 11, 13, 25, 31, 32, 39, 40, 41, 43, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80}
_APPLICATION |= {*range(82, 87), 88, 89, 94, *range(96, 106), *range(126, 136), 139}
_HARMLESS = {14, 37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 157, 160, 161}
_ACCOMPANYING = {45, 154, 171, 172}
_NVLINK = range(144, 151)  # of any severity, which only their line in the kernel log gives


def judge(xid: int, policy: HealthPolicy, says_fatal: bool = False) -> tuple[Remedy | None, str]:
    """The remedy, if it is a fault of the GPU's, and its meaning.

    `says_fatal` is whether its line in the kernel log has the word "Fatal".
    """
    if xid in policy.ignore_xids:
        return None, "it is in ignore_xids"
    if xid in _FAULTS:
        return _FAULTS[xid]
    if xid in policy.fatal_xids:
        return Remedy.RESET, "it is in fatal_xids"
    if xid in _APPLICATION:
        return None, "an application's own error"
    if says_fatal:
        return Remedy.RESET, "fatal NVLink error" if xid in _NVLINK else "the driver calls it fatal"
    if xid in _NVLINK:
        return None, "an NVLink error, which counts only if the kernel log calls it fatal"
    if xid in _HARMLESS:
        return None, "it needs no action"
    return None, "it accompanies other signals" if xid in _ACCOMPANYING else "it is unknown"
