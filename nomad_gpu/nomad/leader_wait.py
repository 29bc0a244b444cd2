"""Sends a request again once the servers have a leader, if it failed while they had none.

Nomad answers 500 both during an election and to many a request that can never work, and has a
dozen wordings for the first. So the two are told apart by whether the leader answers another.
"""

import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import TypeVar

from nomad_gpu.errors import NomadError
from nomad_gpu.nomad import failures
from nomad_gpu.waiting import Retry

T = TypeVar("T")

LONGEST_ELECTION = 60.0  # an agent takes up to 40 s to give up on a leader that has fallen silent
_TRIES = 3  # of the request, with a leader that answers between them
_CONDITIONS = ("cas", "lock-acquire", "lock-renew", "lock-release")


def is_harmless_twice(method: str, path: str, query: Mapping[str, object]) -> bool:
    """Whether a request may be sent again, though Nomad may have carried it out."""
    if method == "GET":
        return True
    if path.startswith("/v1/var/"):  # one with a condition would be refused for its own success
        return not any(name in query for name in _CONDITIONS)
    is_plan = path.startswith("/v1/job/") and path.endswith("/plan")
    # Nomad takes a job that it already has, unchanged, for the same one.
    return method == "POST" and (is_plan or path in ("/v1/jobs/parse", "/v1/jobs"))


def after_election(
    wait: Retry, error: NomadError, send: Callable[[], T], ask_leader: Callable[[], object]
) -> T:
    """The answer to a request that has failed with `error`. Raises its latest error if none."""
    deadline = time.monotonic() + wait.seconds
    notice = f"waiting up to {wait.seconds:g} s for Nomad's leader: {error}"
    say_once = cache(lambda: wait.report(notice))
    for _ in range(_TRIES - 1):
        if not _may_be_election(error):
            break
        try:
            left = deadline - time.monotonic()
            Retry(left, lambda progress: say_once(), has_answered=True).ask(ask_leader)
        except NomadError as refusal:
            if refusal.is_transient:
                break
        try:
            return send()
        except NomadError as latest:
            error = latest
    raise error


def _may_be_election(error: NomadError) -> bool:
    return error.is_transient and not failures.says_no_such_region(error.answer)
