"""`mig_on_demand`, `share.on_demand`: reports this node's cards, and follows the planner's orders.

A change goes: withdraw what is to leave, wait for the servers, look again, and only then change. If
an allocation lands meanwhile and is not turned away, it stays, and the change is dropped at once.
A job is stopped only by `Evictions`, whose devices are withdrawn here along with all the others.
"""

import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.on_demand import following, kept_room, queue_only
from nomad_gpu.core.on_demand.change import Change
from nomad_gpu.core.on_demand.messages import (
    REPORT_PERIOD,
    REPORTS,
    CardOrder,
    NodeReport,
    Orders,
)
from nomad_gpu.core.on_demand.recording import held_as_before, note_adopted
from nomad_gpu.core.on_demand.reporting import report_of
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.daemon.controller import Tools, retry_pause
from nomad_gpu.daemon.facts import RoomsKept
from nomad_gpu.daemon.on_demand.card_trials import CardTrials
from nomad_gpu.daemon.on_demand.evictions import Evictions
from nomad_gpu.daemon.on_demand.order_watch import OrderWatch
from nomad_gpu.daemon.on_demand.withdrawals import Withdrawals
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import BusyError, NomadError, StateError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.workflows import runner
from nomad_gpu.workflows.execution import Hooks
from nomad_gpu.workflows.local_node import LocalNode

_WHILE_CHANGING, _WHILE_WAITING, _AT_REST = 0.25, 2.0, 15.0  # between looks
_DROPPED_FOR = 10.0  # by then the planner has seen the allocation too


class OnDemandController:
    """Brings each card towards its order. It keeps no plan of its own, so a restart loses none."""

    name = "on-demand"
    failure = "cannot follow the queue"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._config = tools, tools.local.config
        # The history has one entry for each change, and the log need not have its every step.
        self._local = LocalNode(self._config, report=lambda progress: None)
        self._life = secrets.token_hex(4)
        self._orders, self._withdrawals = OrderWatch(tools), Withdrawals(tools)
        self._trials, self._evictions = CardTrials(tools), Evictions(tools, self._withdrawals)
        self._reported: tuple[str, NodeReport] | None = None  # with the node's id
        self._report_again_at = self._report_not_before = 0.0
        self._dropped: dict[Change, float] = {}  # until when each is not tried again
        self._room_for: dict[str, str] = {}  # by card
        self._rooms = kept_room.Rooms()
        self._allocations: Sequence[Allocation] = ()

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if snapshot.intent.revision < self._local.store.read_intent().revision:
            return _WHILE_CHANGING  # what was withdrawn stays so until the monitor has caught up
        if nomad.problem:  # its orders lapse, and its next report tells the planner that it is back
            self._life = secrets.token_hex(4)
        self._adopt_holders(snapshot, nomad)
        limits = self._trials.limits(snapshot, nomad.allocations or ())
        report = report_of(
            snapshot.observed,
            snapshot.intent,
            snapshot.inventory,
            self._config,
            limits,
            self._life,
        )
        orders = self._orders.in_force(report.edition)
        if not nomad.is_awaited:  # a short outage, such as an election, changes nothing
            self._allocations = nomad.allocations or ()
            self._keep_rooms(snapshot, report, orders, nomad)
        changes, set_aside = self._wanted(snapshot, report, orders, nomad.all_visible)
        self._evictions.follow(orders.evictions, self._allocations)
        going_on = self._rooms.going_on(self._allocations, time.time())
        holders = [each for each in going_on if not self._evictions.is_leaving(each)]
        ahead = queue_only.withdrawn_ahead(snapshot.observed, report)
        keys = set_aside.union(ahead, self._evictions.devices, *(c.to_withdraw for c in changes))
        self._withdrawals.set(kept_room.free_parts(keys, snapshot.inventory.offers, holders))
        if nomad.node and nomad.all_visible and self._config.has_on_demand:
            self._orders.follow(nomad.node.id)
            declined = self._evictions.declined
            self._send_report(nomad.node, msgspec.structs.replace(report, declined=declined))
            self._evictions.go_on(nomad.node, report, set_aside)
        if limits.is_busy:
            return _WHILE_WAITING
        if ready := self._ready(changes, holders, snapshot, nomad):
            self._make(ready, snapshot)
        if changes or self._evictions.is_under_way:
            return _WHILE_CHANGING
        if nomad.node and not self._withdrawals.are_heard(ahead & snapshot.observed.closed):
            self._withdrawals.ask_servers(nomad.node)
            return _WHILE_WAITING
        if self._trials.awaits_retry or orders.evictions:
            return _WHILE_WAITING
        return _WHILE_WAITING if set_aside or self._reported is None else _AT_REST

    def _adopt_holders(self, snapshot: Snapshot, nomad: NomadView) -> None:
        """Keeps offering the shares and names that are held, as after a reboot."""
        allocations = nomad.allocations or ()
        if held := held_as_before(snapshot.observed, allocations, nomad.all_visible, self._config):
            with suppress(StateError), self._local.store.edit_intent() as intent:
                note_adopted(intent, held)

    def _keep_rooms(
        self, snapshot: Snapshot, report: NodeReport, orders: Orders, nomad: NomadView
    ) -> None:
        """Tells Reserve where to turn allocations away."""
        ordered = [
            room
            for card in report.cards
            if not card.obstacle
            for room in orders.cards.get(card.uuid, CardOrder()).keep
            if set(room.devices) <= {device.uuid for device in card.devices}
        ]
        ordered += queue_only.rooms_to_close(snapshot.observed, report)
        spares_batch = nomad.node is None or nomad.node.lost_batch_problem is not None
        if spares_batch:  # only a service can then be turned away, and only from such a room
            ordered = [room for room in ordered if room.is_cleared and nomad.node]
        reserved_at = {id_: last.at for id_, last in snapshot.observed.handovers.items()}
        rooms = replace(self._rooms, spares_batch=spares_batch)
        rooms = rooms.after(ordered, self._allocations, reserved_at, time.time())
        if rooms != self._rooms:
            self._rooms = rooms
            self._tools.post(RoomsKept(rooms))

    def _wanted(
        self, snapshot: Snapshot, report: NodeReport, orders: Orders, all_visible: bool
    ) -> tuple[list[Change], set[str]]:
        """The changes to make, and the other devices that are to take no new work."""
        now, gpus = self._tools.monotonic(), {gpu.uuid: gpu for gpu in snapshot.observed.gpus}
        self._dropped = {change: until for change, until in self._dropped.items() if now < until}
        unfinished = following.left_unfinished(snapshot.observed, snapshot.intent)
        changes = [each for each in unfinished if not self._trials.has_failed(each.gpu)]
        set_aside = self._rooms.being_cleared
        for card in report.cards:
            if card.obstacle or card.uuid in snapshot.intent.changes:
                continue
            gpu, model = gpus[card.uuid], report.models[card.model]
            order = orders.cards.get(card.uuid, CardOrder())
            change = following.change_for(gpu, card, model, order)
            if change and change not in self._dropped:
                set_aside |= following.withdrawn_once_made(card, model, order)
            if all_visible and not change:
                observed, allocations = snapshot.observed, self._allocations
                change = following.without_old_names(gpu, observed, allocations, self._config)
            if change := change or following.back_to_whole(gpu, card, model):
                changes += [] if change in self._dropped else [change]
            set_aside |= following.set_aside(card, order)
            if order.room_for and order.room_for != self._room_for.get(card.uuid):
                reason = f"batch work is left to finish, to make room for {order.room_for}"
                evidence = {"gpu": card.uuid, "jobs": order.room_for}
                self._local.store.history.record(
                    "keep-room", f"GPU {card.index}", reason, **evidence
                )
            self._room_for[card.uuid] = order.room_for
        return changes, set_aside

    def _send_report(self, node: NomadNode, report: NodeReport) -> None:
        now = self._tools.monotonic()
        is_current = self._reported == (node.id, report) and now < self._report_again_at
        if is_current or now < self._report_not_before:
            return
        try:
            self._reported = None
            Variables(self._local.http).write(REPORTS + node.id, report)
        except NomadError as error:
            self._report_not_before = now + retry_pause(
                error, self.failure, self._tools.warning_log
            )
            return
        self._reported, self._report_again_at = (node.id, report), now + REPORT_PERIOD
        self._tools.warning_log.update(self.failure)

    def _ready(
        self,
        changes: Sequence[Change],
        holders: Sequence[Allocation],
        snapshot: Snapshot,
        nomad: NomadView,
    ) -> list[Change]:
        """The changes that can be made now. It drops one whose device has work that goes on."""
        node, observed = nomad.node, snapshot.observed
        if node is None or not nomad.all_visible:
            return [each for each in changes if following.needs_no_look(each, observed)]
        if not all(self._withdrawals.are_heard(each.to_withdraw) for each in changes):
            self._withdrawals.ask_servers(node)
        final = [each for each in changes if self._withdrawals.are_final(each.to_withdraw)]
        if not final and not any(following.in_the_way(each, observed, holders) for each in changes):
            return []
        allocations, ready = node.allocations(), []
        holders = self._rooms.going_on(allocations, time.time())
        for change in changes:
            if holder := following.in_the_way(change, observed, holders):
                self._drop(change, holder, snapshot)
            elif change in final and not following.in_the_way(change, observed, allocations):
                ready.append(change)
        return ready

    def _drop(self, change: Change, holder: Allocation, snapshot: Snapshot) -> None:
        self._dropped[change] = self._tools.monotonic() + _DROPPED_FOR
        gpu = snapshot.observed.gpu(change.gpu)
        evidence = {"gpu": gpu.uuid, "jobs": ",".join(change.jobs), "allocation": holder.id}
        reason = f"{holder} has the device, and keeps it"
        self._local.store.history.record(
            "on-demand-dropped", f"GPU {gpu.index}", reason, **evidence
        )

    def _make(self, changes: Sequence[Change], snapshot: Snapshot) -> None:
        uuids = tuple(change.gpu for change in changes)
        request = Request(
            Operation.ON_DEMAND, uuids, Source.ON_DEMAND, may_stop=False, changes=tuple(changes)
        )
        try:
            hooks = Hooks(on_failure=self._trials.note_failure)
            runner.run(self._local, request, snapshot.observed, hooks)
        except BusyError:
            return  # an operator's run comes first
        except StateError as error:
            for uuid in uuids:
                self._trials.note_failure(snapshot.observed.gpu(uuid), error)
        for uuid in uuids:
            self._trials.note_change(uuid)
