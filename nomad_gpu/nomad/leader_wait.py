"""Sends a request again once the servers have a leader, if it failed while they had none.

Nomad answers 500 both during an election and to many a request that can never work, and has a
dozen wordings for the first. So the two are told apart by whether the leader answers another.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from nomad_gpu.errors import NomadError
from nomad_gpu.nomad import failures

T = TypeVar("T")

LONGEST_ELECTION = 60.0  # an agent takes up to 40 s to give up on a leader that has fallen silent
_TRIES = 3  # of the request, with a leader that answers between them
_PAUSE = 0.5
_CONDITIONS = ("cas", "lock-acquire", "lock-renew", "lock-release")


def is_harmless_twice(method: str, path: str, query: Mapping[str, object]) -> bool:
    """Whether a request may be sent again, though Nomad may have carried it out."""
    if method == "GET":
        return True
    if path.startswith("/v1/var/"):  # one with a condition would be refused for its own success
        return not any(name in query for name in _CONDITIONS)
    is_plan = path.startswith("/v1/job/") and path.endswith("/plan")
    return method == "POST" and (is_plan or path == "/v1/jobs/parse")


@dataclass(frozen=True)
class LeaderWait:
    """How long a request waits for a leader. `report` is told when it begins to wait."""

    seconds: float
    report: Callable[[str], None]

    def retry(
        self, error: NomadError, send: Callable[[], T], ask_leader: Callable[[], object]
    ) -> T:
        """The answer to a request that has failed with `error`. Raises its latest error if none."""
        deadline = time.monotonic() + self.seconds
        for _ in range(_TRIES - 1):
            if not (_may_be_election(error) and self._await_leader(error, ask_leader, deadline)):
                break
            try:
                return send()
            except NomadError as latest:
                error = latest
        raise error

    def _await_leader(
        self, error: NomadError, ask_leader: Callable[[], object], deadline: float
    ) -> bool:
        """False if there was none by the deadline."""
        has_reported = False
        while time.monotonic() < deadline:
            try:
                ask_leader()
            except NomadError as refusal:
                if not _may_be_election(refusal):
                    return True
                if not has_reported:
                    self.report(f"waiting up to {self.seconds:g} s for Nomad's leader: {error}")
                    has_reported = True
                time.sleep(_PAUSE)
            else:
                return True
        return False


def _may_be_election(error: NomadError) -> bool:
    return error.is_transient and not failures.says_no_such_region(error.answer)
