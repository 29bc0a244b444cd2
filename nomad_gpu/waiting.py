"""The ways to wait: for what can only be polled, for a slow call, and for Nomad to come back."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from nomad_gpu.backoff import Backoff
from nomad_gpu.errors import NomadError

T = TypeVar("T")

SHORT_OUTAGE = 10.0  # seconds: enough for a quick election, or for an agent to restart
_BACKOFF = Backoff(0.2, 2.0)


def wait_for(is_done: Callable[[], object], seconds: float, pause: float = 0.05) -> bool:
    """Asks until the answer is true, or the time is up. Returns whether it came true."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
    return True


def in_a_thread(call: Callable[[], T]) -> Future[T]:
    """Starts a call that nobody has to wait for, not even at exit, as an executor would."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="request", daemon=True).start()
    return future


@dataclass(frozen=True)
class Retry:
    """For how many seconds a request to Nomad is repeated after a transient error.

    `report` is told of each new kind of error.
    """

    seconds: float = 0.0
    report: Callable[[str], None] = lambda progress: None
    # A refused connection is more often a wrong address, or an agent that is off. It is waited out
    # only if the agent has answered before or, briefly, if its plugin runs.
    plugin_runs: Callable[[], bool] = lambda: False
    has_answered: bool = False

    def ask(self, question: Callable[[], T]) -> T:
        """The answer to the question. Raises its latest error once the time is up."""
        began, pause, said = time.monotonic(), _BACKOFF.first, set()
        while True:
            try:
                return question()
            except NomadError as error:
                if time.monotonic() + pause >= began + self._limit(error):
                    raise
                if str(error) not in said:
                    said.add(str(error))
                    self.report(f"Trying again: {error}")
            time.sleep(pause)
            pause = _BACKOFF.after(pause)

    def _limit(self, error: NomadError) -> float:
        if error.connection_refused and not self.has_answered:
            return min(self.seconds, SHORT_OUTAGE) if self.plugin_runs() else 0.0
        return self.seconds if error.is_transient else 0.0


# For the plugin, whose agent has answered before.
FOR_EVER = Retry(math.inf, has_answered=True)
THROUGH_AN_ELECTION = Retry(15.0, has_answered=True)
