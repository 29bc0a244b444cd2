"""Warnings about conditions that last: logged when they begin, and not again while they hold."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from nomad_gpu.errors import NomadGpuError

log = logging.getLogger(__name__)


class WarningLog:
    def __init__(self) -> None:
        self._current: dict[str, tuple[str, ...]] = {}

    def update(self, topic: str, *warnings: str) -> None:
        for warning in warnings:
            if warning not in self._current.get(topic, ()):
                log.warning("%s", warning)
        if warnings:
            self._current[topic] = warnings
        else:
            self._current.pop(topic, None)

    @contextmanager
    def attempt(self, topic: str) -> Iterator[None]:
        """Turns a failure into a warning, so that one duty's trouble ends no other."""
        try:
            yield
        except NomadGpuError as error:
            self.update(topic, f"{topic}: {error}")
        except Exception as error:
            if self._current.get(topic) != (message := f"{topic}: unexpected {error!r}",):
                log.exception("%s", message)
            self._current[topic] = (message,)
        else:
            self.update(topic)
