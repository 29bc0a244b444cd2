"""Warnings about conditions that last: logged when they begin, and not again while they last."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from nomad_gpu.errors import NomadGpuError, Problem

log = logging.getLogger(__name__)


class WarningLog:
    """The warnings that apply at present, by topic. Each thread has its own."""

    def __init__(self) -> None:
        self._current: dict[str, tuple[str, ...]] = {}

    def update(self, topic: str, *warnings: str | Problem) -> None:
        """Says which warnings apply to a topic now, and logs the new ones. Empty ones are none."""
        texts = tuple(str(warning) for warning in warnings if warning)
        for text in texts:
            if text not in self._current.get(topic, ()):
                log.warning("%s", text)
        if texts:
            self._current[topic] = texts
        else:
            self._current.pop(topic, None)

    @contextmanager
    def attempt(self, topic: str) -> Iterator[None]:
        """Turns a failure into a warning, so that the trouble of one task ends no other."""
        try:
            yield
        except NomadGpuError as error:
            self.update(topic, f"{topic}: {error}")
        except Exception as error:
            message = f"{topic}: unexpected {error!r}"
            if self._current.get(topic) != (message,):
                log.exception("%s", message)
            self._current[topic] = (message,)
        else:
            self.update(topic)
