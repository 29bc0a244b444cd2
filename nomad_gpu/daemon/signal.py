"""Lets threads sleep until there is news, where polling would cost an idle node CPU."""

import threading
from collections.abc import Iterator


class Signal:
    """A count of the times that there has been news, which any number of threads can wait on."""

    def __init__(self) -> None:
        self.count = 0
        self._condition = threading.Condition()

    def fire(self) -> None:
        with self._condition:
            self.count += 1
            self._condition.notify_all()

    def wait(self, seen: int, seconds: float | None = None) -> None:
        """Waits until it has fired since `count` was `seen`, or for that long."""
        with self._condition:
            self._condition.wait_for(lambda: self.count != seen, seconds)

    def firings(self) -> Iterator[None]:
        """Yields at once, and then after each firing. Those that come meanwhile count as one."""
        while True:
            seen = self.count
            yield
            self.wait(seen)
