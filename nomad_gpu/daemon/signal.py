"""Lets threads sleep until there is news, where polling would cost an idle node CPU."""

import threading
from collections.abc import Iterator


class Signal:
    def __init__(self) -> None:
        self.count = 0
        self._condition = threading.Condition()

    def fire(self) -> None:
        with self._condition:
            self.count += 1
            self._condition.notify_all()

    def wait(self, seen: int) -> None:
        """Until it has fired since `count` was `seen`."""
        with self._condition:
            while self.count == seen:
                self._condition.wait()

    def firings(self) -> Iterator[None]:
        """At once, and then after each firing. Those that come meanwhile count as one."""
        while True:
            seen = self.count
            yield
            self.wait(seen)
