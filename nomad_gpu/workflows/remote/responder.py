"""The node's end of a remote command: it checks each request, and then plans or runs it.

A request is untrusted. It can name only what a typed command can, and goes through the same code.
cluster/remote/messages.py says why none runs twice or late.
"""

import logging
import re
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from nomad_gpu import __version__
from nomad_gpu.cluster.remote import paths
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.messages import (
    FORMAT,
    LONGEST_OUTAGE,
    TICKET_LIFE,
    Envelope,
    RemoteRequest,
    Reply,
    Stage,
)
from nomad_gpu.cluster.remote.previews import Move, Outcome, Preview
from nomad_gpu.core.requests import Source
from nomad_gpu.errors import CalledOffError, NomadGpuError, NoMatchError, RefusedError
from nomad_gpu.nomad.variables import Document, Variables, decoded
from nomad_gpu.text import printable
from nomad_gpu.waiting import Retry
from nomad_gpu.workflows.commands.perform import perform
from nomad_gpu.workflows.commands.preview import preview
from nomad_gpu.workflows.commands.selection import select_gpus
from nomad_gpu.workflows.execution import Hooks, names_of
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.remote.reply_writer import ReplyWriter

log = logging.getLogger(__name__)

_EXCHANGE = re.compile("[0-9a-f]{16}")
_CALLED_OFF = "it was called off, so nothing more was stopped"
_INTERRUPTED = "the plugin was restarted while it worked; run the command again to finish"


def _since_boot() -> float:
    """A clock that nobody can set, and that goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@dataclass(frozen=True)
class _Ticket:
    """Leave to carry out one plan, once."""

    id: str
    command: Command
    preview: Preview
    good_until: float


class Responder:
    """Answers the requests to one node. `take` is for one thread, and the work for any."""

    def __init__(
        self, local: LocalNode, node_id: str, clock: Callable[[], float] = _since_boot
    ) -> None:
        self.node_id = node_id
        self._config, self._variables, self._clock = local.config, Variables(local.http), clock
        self._history = local.store.history
        self._tickets: dict[str, _Ticket] = {}  # by exchange, as is the next
        self._serials: dict[str, int] = {}  # of the latest request that was taken

    def forget_all_but(self, exchanges: Collection[str]) -> None:
        for gone in self._serials.keys() - set(exchanges):
            del self._serials[gone]
            self._tickets.pop(gone, None)

    def take(self, exchange: str) -> Callable[[], None] | None:
        """The work that an exchange's request calls for, or None if it has been taken before."""
        envelope = document = None
        if _EXCHANGE.fullmatch(exchange):
            document = self._variables.read(paths.request(self.node_id, exchange))
            if document is None:
                return None
            envelope = decoded(document, Envelope)
        if document is None or envelope is None:
            log.warning("ignoring the variable %s, which is not a request", exchange)
            return None
        if exchange in self._serials and envelope.serial <= self._serials[exchange]:
            return None
        path = paths.reply(exchange, self.node_id)
        earlier = decoded(self._variables.read(path), Reply)  # an earlier process may have made it
        self._serials[exchange] = envelope.serial
        writer = ReplyWriter(self._variables, path, envelope.serial)
        if earlier is None or earlier.serial < envelope.serial:
            return partial(self._answer, exchange, document, writer)
        if earlier.stage is not Stage.RUNNING:
            return None
        self._history.record("remote-failed", "the latest remote command", _INTERRUPTED)
        outcome = Outcome(changed=True)
        return partial(writer.finish, Stage.FAILED, error=_INTERRUPTED, outcome=outcome)

    def _answer(self, exchange: str, document: Document, writer: ReplyWriter) -> None:
        local, outcome = LocalNode(self._config, writer.say, writer.warn), Outcome()
        try:
            request = _checked(document)
            cordons = local.store.read_intent().cordons.values()
            writer.reasons = {reason for cordon in cordons for reason in cordon.reasons}
            if request.called_off:
                raise CalledOffError(_CALLED_OFF)
            if request.ticket is None:
                writer.start()
                ticket = self._plan(local, exchange, request)
                writer.finish(Stage.PLANNED, preview=ticket.preview, ticket=ticket.id)
            elif self._run(local, exchange, request, writer, outcome):
                writer.finish(Stage.DONE, outcome=outcome)
            else:
                writer.finish(Stage.EXPIRED)
        except NoMatchError as error:
            writer.finish(Stage.NO_MATCH, error=str(error))
        except (NomadGpuError, OSError) as error:
            log.warning("a remote command failed: %s", error)
            text = str(error).encode(errors="replace").decode()
            writer.finish(Stage.FAILED, error=text, outcome=outcome)
        except Exception as error:  # in a thread, it would end the plugin
            log.exception("a remote command failed")
            writer.finish(Stage.FAILED, error=f"unexpected {error!r}", outcome=outcome)

    def _plan(self, local: LocalNode, exchange: str, request: RemoteRequest) -> _Ticket:
        planned = _earlier_reset(local, request) or preview(local, request.command, LONGEST_OUTAGE)
        good_until = self._clock() + TICKET_LIFE
        self._tickets[exchange] = _Ticket(
            secrets.token_hex(8), request.command, planned, good_until
        )
        return self._tickets[exchange]

    def _run(
        self,
        local: LocalNode,
        exchange: str,
        request: RemoteRequest,
        writer: ReplyWriter,
        outcome: Outcome,
    ) -> bool:
        """Performs the ticket's command. Returns False, having done nothing, for a bad ticket."""
        ticket = self._tickets.pop(exchange, None)
        if ticket is None or (ticket.id, ticket.command) != (request.ticket, request.command):
            return False
        if ticket.command.action is Action.PROFILES:
            raise RefusedError("that command only reads")
        # From here on a later process finds that it ran, and does not let it be sent again.
        Retry(LONGEST_OUTAGE).ask(writer.announce)
        writer.start()
        selection = select_gpus(local, ticket.command)
        if self._clock() > ticket.good_until or selection.names != ticket.preview.gpus:
            return False
        history, sender = local.store.history, printable(request.sender)
        history.origin = {
            "asked_by": Source.REMOTE.value,
            "sender": sender,
            "rollout": request.rollout,
        }
        history.record("remote", names_of(selection.gpus), printable(str(ticket.command))[:200])

        def confirm(moves: Sequence[Move]) -> None:
            named = {move.id for move in ticket.preview.moves}
            others = [move.shown for move in moves if move.id not in named]
            if others and not request.may_stop_more:
                cause = f"{others[0]} has arrived since the plan, so nothing was changed"
                raise RefusedError(cause, fix="run the command again")

        def still_wanted() -> bool:
            document = self._variables.read(paths.request(self.node_id, exchange))
            now = decoded(document, RemoteRequest)
            if now is None or now.called_off:
                raise CalledOffError(_CALLED_OFF)
            return True

        hooks = Hooks(confirm=confirm, still_wanted=still_wanted)
        try:
            perform(local, selection, Source.REMOTE, hooks, outcome)
        except (NomadGpuError, OSError) as error:
            history.record("remote-failed", names_of(selection.gpus), printable(str(error)))
            raise
        history.record("remote-done", names_of(selection.gpus), ticket.command.action.value)
        return True


def _earlier_reset(local: LocalNode, request: RemoteRequest) -> Preview | None:
    """A plan to do nothing, if this rollout has reset the GPUs before and they are still sound."""
    if request.command.action is not Action.RESET:
        return None
    selection = select_gpus(local, request.command)
    resets = [each.evidence for each in local.store.history.entries() if each.action == "reset"]
    done = {each.get("gpu") for each in resets if each.get("rollout") == request.rollout}
    health = selection.observed.health
    if any(gpu.uuid not in done or health.of(gpu) for gpu in selection.gpus):
        return None
    local.report("An earlier try at this rollout reset it. To do so again, name only this node.")
    return Preview(selection.names, is_done=True)


def _checked(document: Document) -> RemoteRequest:
    envelope, fix = decoded(document, Envelope), f"this node has nomad-gpu {__version__}"
    if envelope is None or envelope.format != FORMAT:
        raise RefusedError("the request is in a format that it does not know", fix=fix)
    try:
        request = msgspec.json.decode(document.json, type=RemoteRequest)
    except msgspec.DecodeError as error:
        raise RefusedError(f"it does not understand the request: {error}"[:300], fix=fix) from None
    reason = request.command.reason
    if reason is not None and not (reason.isprintable() and reason == reason.strip()):
        raise RefusedError("the reason is not one line of text")
    return request
