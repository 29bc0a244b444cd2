"""The exit status of an allocation that has ended, and what its output would not explain."""

from typing import NamedTuple

from nomad_gpu.cluster.run.meeting import NOBODY_CAME, PATIENCE
from nomad_gpu.cluster.run.wish import Wish
from nomad_gpu.nomad.own_job import Attempt
from nomad_gpu.text import parse_duration, span

BY_SIGNAL = 128  # a shell adds the signal's number to this


class Ending(NamedTuple):
    """An exit status, and a remark for the user, if there is any to make."""

    status: int
    remark: str = ""


def ending_of(attempt: Attempt, wish: Wish) -> Ending:
    """A command that was cut short has not succeeded, even if it has then exited with 0."""
    if attempt.was_cut_off:  # any status is that of a second start
        return Ending(1, f"{attempt.NodeName} has lost the command, as it would in a reboot")
    end = next((each for each in reversed(attempt.events) if each.Type == "Terminated"), None)
    if end is None:
        return Ending(1, f"it is {attempt.ClientStatus} on {attempt.NodeName}, with no exit status")
    status = BY_SIGNAL + end.Signal if end.Signal else end.ExitCode
    status = status if 0 <= status <= 255 else 1
    if (end.Details or {}).get("oom_killed") == "true":
        return Ending(status or 1, "it ran out of RAM; give it more with --ram")
    if limit := _limit_reached(attempt, wish):
        return Ending(status or 1, f"its node has ended it, for its {limit}")
    if any(each.Type == "Killing" and each.Time < end.Time for each in attempt.events):
        return Ending(status or 1, "it was stopped")
    return Ending(status)


def why_not_started(attempt: Attempt) -> str:
    """Why an allocation has ended before its task started, in Nomad's words."""
    meeting = attempt.meeting.Events or []
    if any(each.Type == "Terminated" and each.ExitCode == NOBODY_CAME for each in meeting):
        return f"it waited on {attempt.NodeName} for {span(PATIENCE)}, and the others did not come"
    events = (*meeting, *attempt.events)
    failures = (each.DisplayMessage for each in events if "fail" in each.Type.lower())
    return f"it could not start on {attempt.NodeName}: {next(failures, 'Nomad does not say why')}"


def _limit_reached(attempt: Attempt, wish: Wish) -> str:
    """The flag for which the node has signalled the task, if it has. The signal names no reason."""
    for event in attempt.events:
        if event.Type == "Signaling" and (event.Details or {}).get("signal") == "SIGTERM":
            ran_for = event.Time / 1e9 - (attempt.started_at or 0.0)
            if wish.time and ran_for >= parse_duration(wish.time):
                return f"--time of {wish.time}"
            if wish.idle_limit and ran_for >= parse_duration(wish.idle_limit):
                return f"--idle-limit of {wish.idle_limit}"
    return ""
