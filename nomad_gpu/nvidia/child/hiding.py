"""Keeps this process from opening some GPUs. It is used before the driver is loaded.

NVML opens every GPU as it starts, and skips only one whose /dev node it cannot open. So the child
takes a mount namespace of its own, and there mounts each such node onto itself as `nodev`. No
other process sees that.
"""

import ctypes
import os
from collections.abc import Sequence

_NEW_MOUNT_NAMESPACE, _NEW_USER_NAMESPACE = 0x20000, 0x10000000
_NODEV, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 0x4, 0x20, 0x1000, 0x4000, 0x80000
# A user namespace may not lift these. mount() gives them the same numbers.
_KEPT_FLAGS = os.ST_RDONLY | os.ST_NOSUID | os.ST_NOEXEC


def hide(paths: Sequence[str]) -> None:
    """Makes these /dev nodes unusable, or raises OSError. The process must have only one thread."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def mount(source: bytes | None, target: bytes, flags: int) -> None:
        check(libc.mount(source, target, None, ctypes.c_ulong(flags), None))

    # Root must stay in the host's user namespace, or the driver would refuse it MIG changes.
    user = 0 if os.geteuid() == 0 else _NEW_USER_NAMESPACE
    check(libc.unshare(_NEW_MOUNT_NAMESPACE | user))
    mount(None, b"/", _RECURSIVE | _SLAVE)  # first, so that the next mounts do not reach the host
    for path in map(os.fsencode, paths):
        mount(path, path, _BIND)
        mount(None, path, _REMOUNT | _BIND | _NODEV | os.statvfs(path).f_flag & _KEPT_FLAGS)
