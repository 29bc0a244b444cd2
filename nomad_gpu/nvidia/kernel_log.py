"""The Xids in the kernel log.

Some Xids, such as 119, are never sent as events. The log also keeps those that came while nobody
listened, and those of a GPU that is closed.
"""

import errno
import os
import re
from dataclasses import dataclass

from nomad_gpu.core.numbering import Address, pci_address
from nomad_gpu.paths import on_host

_PATH = "/dev/kmsg"
_LONGEST_RECORD = 16384  # the kernel refuses a read that is too short for the next one
_MOST_READS = 200_000  # at a time, so that a flood cannot keep the reader for ever
# Priority, number, microseconds since the boot, and flags.
_RECORD = re.compile(rb"\d+,(\d+),(\d+),[^;]*;(.*)")
# Anchored, since other lines can quote text that a user chose.
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:.]+)(?: GPU-I:(\d+))?[^)]*\): (\d{1,4})\b")
# A user chooses this name too. It has up to 15 characters, which can include commas.
_PROCESS_NAME = re.compile(r"name=.{0,15}(,|$)")
_FATAL = re.compile(r"(?<!Non)[ ,]Fatal\b")
_DRIVER_LOADED = "NVRM: loading NVIDIA UNIX"


@dataclass(frozen=True)
class LoggedXid:
    """One Xid, as a record of the kernel log gives it."""

    number: int  # of the record
    at: float  # by the monotonic clock
    address: Address | None
    xid: int
    gpu_instance_id: int | None
    says_fatal: bool = False


class KernelLog:
    """A reader of the kernel log, from its start. It takes nothing from other readers."""

    def __init__(self) -> None:
        self.problem = ""  # why it cannot be read
        self.last_number = -1  # of the last record read
        self._descriptor: int | None = None
        self._unfinished = b""

    def read(self) -> list[LoggedXid]:
        """The Xids since the last call, less those from before the driver was last loaded."""
        found: list[LoggedXid] = []
        for line in self._lines():
            if not (record := _RECORD.match(line)):
                continue
            self.last_number, text = int(record[1]), record[3].decode(errors="replace")
            if text.startswith(_DRIVER_LOADED):
                found = []
            elif match := _XID.match(text):
                instance = int(match[2]) if match[2] else None
                at, address = int(record[2]) / 1e6, pci_address(match[1])
                xid, fatal = int(match[3]), bool(_FATAL.search(_PROCESS_NAME.sub("", text, 1)))
                found.append(LoggedXid(self.last_number, at, address, xid, instance, fatal))
        return found

    def _lines(self) -> list[bytes]:
        parts = [self._unfinished]
        try:
            if self._descriptor is None:
                self._descriptor = os.open(on_host(_PATH), os.O_RDONLY | os.O_NONBLOCK)
            self.problem = ""
            while len(parts) < _MOST_READS and (part := _read(self._descriptor)):
                parts.append(part)
        except OSError as error:
            self.problem = f"the kernel log cannot be read ({error.strerror})"
        *lines, self._unfinished = b"".join(parts).split(b"\n")
        return lines

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, _LONGEST_RECORD)
    except OSError as error:
        if error.errno == errno.EPIPE:  # records were overwritten; the next read goes on
            return b"\n"
        if error.errno == errno.EAGAIN:
            return b""
        raise
