"""Reads /proc to tell who a process is, and which allocation it belongs to."""

import re
from contextlib import suppress
from pathlib import Path

from nomad_gpu.text import printable

_ID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# What Nomad's task drivers leave in /proc, in order of trust: a task can rewrite its
# environment, but not its cgroup or mounts.
_MARKS = (
    ("cgroup", re.compile(rf"/nomad(?:\.slice)?/(?:[^/\n]+/)?({_ID})\.")),  # exec, raw_exec
    ("mountinfo", re.compile(rf"/({_ID})/alloc /alloc ")),  # containers
)
_VARIABLE = re.compile(rf"(?:^|\0)NOMAD_ALLOC_ID=({_ID})(?:\0|$)")  # raw_exec without root
_DEEPEST_TREE = 64
_STATE, _PARENT, _START_TIME = 0, 1, 19  # among the fields that follow the name in /proc/PID/stat


def all_pids() -> list[int]:
    """The pid of every process that /proc lists."""
    return [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()]


def read_proc(pid: int, name: str) -> str:
    """One of a process's files in /proc, or nothing if it has ended."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def stat_fields(pid: int) -> list[str]:
    """The fields that follow a process's name in /proc/PID/stat, or none if it has ended."""
    return read_proc(pid, "stat").rpartition(")")[2].split()


def process_identity(pid: int) -> str:
    """The boot and the start time of a live process, which tell it from a later one of that pid."""
    fields = stat_fields(pid)
    if not fields or fields[_STATE] == "Z":
        return ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{fields[_START_TIME]}"
    return ""


def parent_of(pid: int) -> int:
    """The pid of a process's parent, or 0 if the process has ended."""
    fields = stat_fields(pid)
    return int(fields[_PARENT]) if fields else 0


def allocation_of(pid: int) -> str | None:
    """The id of the allocation that a process belongs to, if any."""
    for name, mark in _MARKS:
        if match := mark.search(read_proc(pid, name)):
            return match[1]
    found = None
    for _ in range(_DEEPEST_TREE):  # the topmost ancestor got its variables from Nomad itself
        if match := _VARIABLE.search(read_proc(pid, "environ")):
            found = match[1]
        if (pid := parent_of(pid)) <= 1:
            break
    return found


def start_time(pid: int) -> int:
    """When a process started, in clock ticks since the boot, or 0 if it has ended."""
    fields = stat_fields(pid)
    return int(fields[_START_TIME]) if fields else 0


def lacks_path(pid: int, path: str) -> bool:
    """Whether a live process certainly has no such path under its own root folder."""
    try:
        Path(f"/proc/{pid}/root{path}").stat()
    except FileNotFoundError:
        with suppress(OSError):
            return Path(f"/proc/{pid}/root/").is_dir()
    except OSError:
        pass
    return False


def describe_process(pid: int) -> str:
    return f"{printable(read_proc(pid, 'comm').strip()) or 'a process'} (pid {pid})"
