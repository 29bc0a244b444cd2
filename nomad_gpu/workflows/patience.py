"""Asks Nomad again, for a while, after an error that may pass."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from nomad_gpu.errors import NomadError

T = TypeVar("T")

SHORT = 10.0  # seconds: enough for an election, or for an agent to restart
_LONGEST_PAUSE = 3.0


@dataclass(frozen=True)
class Patience:
    """How long one question may go unanswered. `report` is told of each new kind of error."""

    seconds: float = 0.0
    report: Callable[[str], None] = lambda progress: None
    plugin_runs: Callable[[], bool] = lambda: False  # then its agent does too
    has_answered: bool = False  # the address is known to be right

    def ask(self, question: Callable[[], T]) -> T:
        began, pause, said = time.monotonic(), 0.2, set()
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
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _limit(self, error: NomadError) -> float:
        if not error.is_transient:
            return 0.0
        if error.connection_refused and not self.has_answered:
            # More often a wrong address, or an agent that is off.
            return min(self.seconds, SHORT) if self.plugin_runs() else 0.0
        return self.seconds
