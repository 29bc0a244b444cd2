"""The servers' clock, for judging the age of what they have dated. This machine's may be wrong."""

import time
from collections.abc import Callable


class ServersClock:
    """The time on the servers: the newest date seen from them, and the time that has passed since.

    Nomad's API does not tell the time, so this is behind by as much as that date was old.
    """

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._monotonic = monotonic
        self._ahead = -monotonic()

    def note(self, date: float) -> None:
        """Takes a time that the servers have given to something, and so have already reached."""
        self._ahead = max(self._ahead, date - self._monotonic())

    def now(self) -> float:
        return self._monotonic() + self._ahead
