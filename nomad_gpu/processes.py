"""Tells which allocation a process belongs to, from what Nomad's task drivers leave in /proc."""

import re
from contextlib import suppress
from pathlib import Path

from nomad_gpu.text import printable

_ID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# In order of trust: a task can rewrite its environment, but not its cgroup or mounts.
_MARKS = (
    ("cgroup", re.compile(rf"/nomad(?:\.slice)?/(?:[^/\n]+/)?({_ID})\.")),  # exec, raw_exec
    ("mountinfo", re.compile(rf"/({_ID})/alloc /alloc ")),  # containers
)
_VARIABLE = re.compile(rf"(?:^|\0)NOMAD_ALLOC_ID=({_ID})(?:\0|$)")  # raw_exec without root
_DEEPEST_TREE = 64


def _read(pid: int, name: str) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def allocation_of(pid: int) -> str | None:
    for name, mark in _MARKS:
        if match := mark.search(_read(pid, name)):
            return match[1]
    found = None
    for _ in range(_DEEPEST_TREE):  # the topmost ancestor got its variables from Nomad itself
        if match := _VARIABLE.search(_read(pid, "environ")):
            found = match[1]
        fields = _read(pid, "stat").rpartition(")")[2].split()
        if len(fields) < 2 or (pid := int(fields[1])) <= 1:
            break
    return found


def describe_process(pid: int) -> str:
    return f"{printable(_read(pid, 'comm').strip()) or 'a process'} (pid {pid})"
