"""The operator's end of a remote command: sends its requests, and gathers the replies."""

import getpass
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from nomad_gpu.backoff import Backoff
from nomad_gpu.cluster.remote import paths
from nomad_gpu.cluster.remote.commands import Command
from nomad_gpu.cluster.remote.messages import (
    FORMAT,
    HEARTBEAT,
    LONGEST_OUTAGE,
    Envelope,
    RemoteRequest,
    Reply,
    Stage,
)
from nomad_gpu.cluster.remote.previews import Outcome
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.variables import TooLargeError, Variables, decoded
from nomad_gpu.text import printable
from nomad_gpu.waiting import Retry

T = TypeVar("T")

LONGEST_SILENCE = 4 * HEARTBEAT  # of a node, while the servers answer
_POLLS = Backoff(0.1, 1.0, growth=1.2)  # while there is no news
_KEPT = 7 * 24 * 3600 * 10**9  # nanoseconds, for what a command that was killed has left
_MOST_TIDIED = 100


class Exchange:
    """One run of one command, with any number of nodes. Each has one request at a time."""

    def __init__(
        self, variables: Variables, command: Command, rollout: str, report: Callable[[str], None]
    ) -> None:
        self._variables, self._id = variables, secrets.token_hex(8)
        self._first = RemoteRequest(FORMAT, 0, command, _sender(), rollout)
        self._retry = Retry(LONGEST_OUTAGE, report, has_answered=True)
        self._requests: dict[str, RemoteRequest] = {}  # the latest, by node id, as are the next
        self._heard_at: dict[str, float] = {}  # only while an answer is awaited
        self._indexes: dict[str, int] = {}  # of the replies that have been read
        self._pause = _POLLS.first

    @property
    def awaited(self) -> set[str]:
        """The nodes that have yet to give their last word on a request."""
        return set(self._heard_at)

    def overdue(self) -> set[str]:
        """The awaited nodes that have missed a heartbeat."""
        since = time.monotonic() - HEARTBEAT - 2 * _POLLS.longest
        return {node_id for node_id, at in self._heard_at.items() if at < since}

    def send(self, node_id: str, ticket: str | None = None, may_stop_more: bool = False) -> None:
        """Asks for a plan or, with a plan's ticket, for that to be carried out."""
        serial = self._requests.get(node_id, self._first).serial + 1
        request = replace(self._first, serial=serial, ticket=ticket, may_stop_more=may_stop_more)
        self._heard_at[node_id] = time.monotonic()  # first, since a write that fails may happen
        try:
            self._post(node_id, request)
        except TooLargeError as error:
            raise error.within("the command is too long to send") from None
        self._heard_at[node_id], self._pause = time.monotonic(), _POLLS.first

    def is_to_run(self, node_id: str) -> bool:
        return self._requests.get(node_id, self._first).ticket is not None

    def call_off(self, node_id: str) -> None:
        self._post(node_id, replace(self._requests[node_id], called_off=True))

    def _post(self, node_id: str, request: RemoteRequest) -> None:
        self._requests[node_id] = request
        write = self._variables.write
        self._ask(lambda: write(paths.request(node_id, self._id), request))
        self._ask(lambda: write(paths.doorbell(node_id), secrets.token_hex(8)))

    def _ask(self, question: Callable[[], T]) -> T:
        """Asks Nomad, through any outage. That time does not count as a node's silence."""
        began = time.monotonic()
        answer = self._retry.ask(question)
        spent = time.monotonic() - began
        self._heard_at = {node_id: at + spent for node_id, at in self._heard_at.items()}
        return answer

    def news(self) -> dict[str, Reply]:
        """Waits a moment, and gives the replies that are new. Long silence counts as a failure."""
        time.sleep(self._pause)
        listed = self._ask(lambda: self._variables.under(paths.reply(self._id)))
        found = {}
        for node_id in self.awaited:
            reply = None
            if node_id in listed and listed[node_id].ModifyIndex != self._indexes.get(node_id):
                reply = self._read(node_id)
            if reply is None and time.monotonic() > self._heard_at[node_id] + LONGEST_SILENCE:
                reply = self._give_up(node_id)
            if reply:
                found[node_id], self._heard_at[node_id] = reply, time.monotonic()
        for node_id, reply in found.items():
            if reply.stage is not Stage.RUNNING:
                del self._heard_at[node_id]
        self._pause = _POLLS.first if found else _POLLS.after(self._pause)
        return found

    def await_only(self, node_ids: Collection[str]) -> None:
        """Awaits the last word of those of these nodes that were told to run, and of no others.

        After an interruption, one may have been read and lost, so it is read again.
        """
        running = [each for each in node_ids if self.is_to_run(each)]
        self._heard_at = dict.fromkeys(running, time.monotonic())
        self._indexes.clear()

    def _read(self, node_id: str) -> Reply | None:
        document = self._ask(partial(self._variables.read, paths.reply(self._id, node_id)))
        envelope, serial = decoded(document, Envelope), self._requests[node_id].serial
        if document is None:
            return None
        self._indexes[node_id] = document.index
        if envelope is None or envelope.serial != serial:
            return None
        if envelope.format == FORMAT and (reply := decoded(document, Reply)):
            return reply
        return self._give_up(node_id, "its answer is in a newer format; upgrade nomad-gpu here")

    def _give_up(self, node_id: str, why: str = "") -> Reply:
        why = why or f"it has not answered for {LONGEST_SILENCE:g} s; see Nomad's log there"
        self.call_off(node_id)
        may_have_run = self.is_to_run(node_id)
        if may_have_run:
            why += ". The command is called off, but may have begun"
        serial = self._requests[node_id].serial
        return Reply(FORMAT, serial, Stage.FAILED, error=why, outcome=Outcome(may_have_run))

    def close(self) -> None:
        """Removes the variables of the requests that are over, and those left from long ago."""
        with suppress(NomadError):  # a later command tidies up
            if self._requests:
                self._tidy()
            for node_id in self._requests:
                if not (node_id in self._heard_at and self.is_to_run(node_id)):
                    self._variables.delete(paths.request(node_id, self._id))
                    self._variables.delete(paths.reply(self._id, node_id))

    def _tidy(self) -> None:
        by_exchange: dict[str, dict[str, int]] = defaultdict(dict)  # when each path was written
        for rest, variable in self._variables.under(paths.REQUESTS).items():
            by_exchange[rest.partition("/")[2]][paths.REQUESTS + rest] = variable.ModifyTime
        for rest, variable in self._variables.under(paths.REPLIES).items():
            by_exchange[rest.partition("/")[0]][paths.REPLIES + rest] = variable.ModifyTime
        now = max(by_exchange[self._id].values(), default=0)  # by the leader's clock, not ours
        old = [each for each in by_exchange.values() if all(t < now - _KEPT for t in each.values())]
        for path in [path for times in old for path in times][:_MOST_TIDIED]:
            self._variables.delete(path)


def _sender() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "?"
    return printable(f"{user}@{socket.gethostname()}")[:200]
