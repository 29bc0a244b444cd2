"""Keeps a node's reply up to date while it works, without the work ever waiting for Nomad."""

import logging
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from nomad_gpu.cluster.remote.messages import FORMAT, HEARTBEAT, Line, Reply, Stage
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.variables import TooLargeError, Variables
from nomad_gpu.text import printable
from nomad_gpu.waiting import Retry

log = logging.getLogger(__name__)

_PAUSE = 0.5  # between writes, each of which goes through Raft
_LAST_TRIES = 3600.0  # seconds for which a result waits for Nomad to come back
_MOST_LINES, _LONGEST_LINE = 200, 2000


class ReplyWriter:
    """The reply to one request. `say` and `warn` add to its progress."""

    def __init__(self, variables: Variables, path: str, serial: int) -> None:
        self._variables, self._path = variables, path
        self._reply = Reply(FORMAT, serial, Stage.RUNNING)
        self._lines: list[Line] = []
        self.reasons: Collection[str] = ()  # that operators have given, and that lines may quote
        self._news, self._is_over = threading.Event(), False
        self._thread = threading.Thread(target=self._keep_writing, name="reply", daemon=True)

    def say(self, text: str, is_warning: bool = False) -> None:
        log.log(logging.WARNING if is_warning else logging.INFO, "%s", text)
        number = self._lines[-1].number + 1 if self._lines else 0
        quoted = tuple(each for each in self.reasons if each in text)
        line = Line(number, printable(text)[:_LONGEST_LINE], is_warning, quoted)
        self._lines = [*self._lines[-_MOST_LINES:], line]
        self._news.set()

    def warn(self, text: str) -> None:
        self.say(text, is_warning=True)

    def start(self) -> None:
        """Writes the progress, and a heartbeat, from now until `finish`."""
        self._thread.start()

    def announce(self) -> None:
        """Says that the work has begun. Raises if Nomad may not have heard."""
        self._write(self._reply)

    def finish(self, stage: Stage, **fields: object) -> None:
        self._is_over = True
        self._news.set()
        if self._thread.is_alive():
            self._thread.join()
        reply = replace(self._reply, stage=stage, **fields)
        try:
            Retry(_LAST_TRIES, has_answered=True).ask(lambda: self._write_last(reply))
        except NomadError as error:
            log.warning("cannot answer a remote command: %s", error)

    def _write_last(self, reply: Reply) -> None:
        try:
            self._write(reply)
        except TooLargeError as error:
            self._lines, cause = [], f"its answer is too long: {error}; name fewer GPUs"
            self._write(replace(reply, stage=Stage.FAILED, error=cause, preview=None, ticket=None))

    def _keep_writing(self) -> None:
        while True:
            self._news.wait(HEARTBEAT)
            self._news.clear()
            if self._is_over:
                return
            self._reply = replace(self._reply, beat=self._reply.beat + 1)
            with suppress(NomadError, TooLargeError):  # the next write has it all again
                self._write(self._reply)
            time.sleep(_PAUSE)

    def _write(self, reply: Reply) -> None:
        self._variables.write(self._path, replace(reply, lines=tuple(self._lines)))
