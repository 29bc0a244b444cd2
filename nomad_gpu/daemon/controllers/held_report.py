"""Under ACLs, tells what is held on this node to the tokens that cannot see every allocation."""

import logging
from contextlib import suppress

from nomad_gpu.core.held import HELD, Held, held_by
from nomad_gpu.daemon.controller import Tools, retry_pause
from nomad_gpu.daemon.facts import HeldReported
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import ForbiddenError, NomadError
from nomad_gpu.nomad.acl import acls_are_on
from nomad_gpu.nomad.variables import TooLargeError, Variables

log = logging.getLogger(__name__)

_AFTER_REFUSAL = 60.0
_REWRITTEN_AFTER = 600.0  # in case someone has removed the variable
_ABANDONED_AFTER = 86400.0
_MOST_REMOVED = 50


class HeldReportController:
    """Writes the variable whenever an allocation comes or goes.

    A node that can no longer do so cannot remove it either. So the summary says whether it counts.
    """

    name = "held-report"
    failure = "cannot tell teams' tokens which devices are held"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._variables = tools, Variables(tools.local.http)
        self._is_current = tools.stored.reports_held
        self._has_acls: bool | None = None  # it takes a restart of the agent to change that
        self._written: tuple[str, Held] | None = None  # with the node's id
        self._written_at = self._retry_at = 0.0
        self._has_tidied = self._was_refused = False

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.is_awaited:
            return None
        if nomad.node is None or not nomad.all_visible:
            self._note(is_current=False)
            return None
        now = self._tools.monotonic()
        if now < self._retry_at:
            return self._retry_at - now
        try:
            if self._has_acls is None:
                self._has_acls = acls_are_on(self._tools.local.http)
            if self._has_acls:
                self._write(nomad.node.id, held_by(nomad.allocations or ()), now)
        except (NomadError, TooLargeError) as error:
            self._retry_at = now + self._pause_after(error)
            return self._retry_at - now
        self._tools.warning_log.update(self.failure)
        self._note(is_current=self._has_acls)
        return _REWRITTEN_AFTER if self._has_acls else None

    def _write(self, node_id: str, held: Held, now: float) -> None:
        is_old = bool(held.allocations) and now >= self._written_at + _REWRITTEN_AFTER
        if self._written == (node_id, held) and not is_old:
            return
        self._written = None  # a write that gets no answer may have happened
        if held.allocations:
            self._variables.write(HELD + node_id, held)
        else:
            self._variables.delete(HELD + node_id)
        self._written, self._written_at = (node_id, held), now
        if held.allocations and not self._has_tidied:
            with suppress(NomadError):  # the next node that starts tries again
                self._remove_abandoned(node_id)
            self._has_tidied = True

    def _remove_abandoned(self, node_id: str) -> None:
        """Removes the variables of nodes that are gone. The date of our own tells the time."""
        listed = self._variables.under(HELD)
        if own := listed.get(node_id):
            oldest_kept = own.ModifyTime - _ABANDONED_AFTER * 1e9
            abandoned = [name for name, each in listed.items() if each.ModifyTime < oldest_kept]
            for name in abandoned[:_MOST_REMOVED]:
                self._variables.delete(HELD + name)

    def _pause_after(self, error: NomadError | TooLargeError) -> float:
        if isinstance(error, NomadError) and error.is_transient:
            return retry_pause(error, self.failure, self._tools.warning_log)
        if not isinstance(error, ForbiddenError):
            self._tools.warning_log.update(self.failure, f"{self.failure}: {error}")
        elif not self._was_refused:  # no fault, unless the cluster has teams' tokens
            log.info("%s: %s", self.failure, error)
            self._was_refused = True
        self._note(is_current=False)
        return _AFTER_REFUSAL

    def _note(self, is_current: bool) -> None:
        if is_current != self._is_current:
            self._is_current = is_current
            self._tools.post(HeldReported(is_current))
