"""Keeps a throwaway cluster away from a Nomad agent that does real work on this machine."""

import os
from pathlib import Path

from nomad_gpu.errors import RefusedError
from nomad_gpu.processes import all_pids, read_proc

# A variable that every process of a throwaway cluster inherits, so that exactly those can be ended.
CLUSTER_MARK = "NOMAD_GPU_CLUSTER"


def refuse_beside_a_live_agent() -> None:
    """Agents that run as root share their cgroups, so one can end or repin another's tasks."""
    if os.geteuid() == 0 and (pids := live_agents()):
        raise RefusedError(
            f"a Nomad agent is running on this machine, as pid {pids[0]}. A second one that runs "
            "as root would share its cgroups, and could disturb its tasks",
            fix="run this as a user other than root, or on another machine",
        )


def live_agents() -> list[int]:
    """The pids of the Nomad agents that are not part of a throwaway cluster."""
    # A process that has just ended has no environment either, so its command is read again.
    return [pid for pid in all_pids() if _is_agent(pid) and not _is_marked(pid) and _is_agent(pid)]


def _is_agent(pid: int) -> bool:
    program, *arguments = read_proc(pid, "cmdline").split("\0")
    return Path(program).name.startswith("nomad") and arguments[:1] == ["agent"]


def _is_marked(pid: int) -> bool:
    variables = read_proc(pid, "environ").split("\0")
    return any(each.startswith(f"{CLUSTER_MARK}=") for each in variables)
