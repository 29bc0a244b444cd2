"""What a workflow works with: the stored state, the running plugin, and this node's agent."""

import time
from collections.abc import Callable, Collection
from contextlib import closing as closed_after
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.closing import Closing, to_close
from nomad_gpu.core.health.assess import assess
from nomad_gpu.core.records import Intent, Observed, PluginStatus
from nomad_gpu.core.sharing.modes import is_ignored
from nomad_gpu.core.sharing.mps import is_freed
from nomad_gpu.errors import DriverError, RefusedError
from nomad_gpu.model import Event, Scan
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.device_nodes import node_problems
from nomad_gpu.nvidia.scan import scan_once
from nomad_gpu.state.store import Store
from nomad_gpu.workflows import clock, mps
from nomad_gpu.workflows.foreign import find_foreign
from nomad_gpu.workflows.xid_feed import XidFeed

_PLUGIN_WAIT = 180.0  # it may have to wake every GPU first


class LocalNode:
    def __init__(self, config: Config, report: Callable[[str], None]) -> None:
        self.config = config
        self.report = report
        self.store = Store(config.state_dir)
        self.http = NomadHttp(config.nomad)

    def closing(self, stored: Observed, intent: Intent, status: PluginStatus | None) -> Closing:
        """What a command must leave closed: all that the plugin does, or would."""
        closing = to_close(stored.cards, intent, self.config, driver_files.epoch().boot)
        if status is None:  # then nothing else keeps the records up to date
            return replace(closing, wants_look=True)
        closed = {card.gpu.uuid for card in stored.cards if card.closed} - closing.spare
        silent = frozenset(card.gpu.uuid for card in stored.cards if card.silent)
        return Closing(closing.needed | closed, spare=closing.spare, silent=silent, busy=True)

    def scan(self) -> tuple[Observed, Scan]:
        """What the plugin remembers, brought up to date with a scan that opens no closed GPU."""
        intent = self.store.read_intent()
        stored = self.store.read_observed()  # last, so that the store's warnings are about it
        status = self.store.read_status()
        scan = scan_once(stored.cards, self.closing(stored, intent, status))
        return self.updated(stored, scan, intent, plugin_runs=status is not None), scan

    def updated(self, stored: Observed, scan: Scan, intent: Intent, plugin_runs: bool) -> Observed:
        """Where no plugin runs, this also looks at what only the plugin would."""
        observed = clock.with_clock(stored)
        observed = observed.with_scan(scan, intent, clock.now(observed))
        events: list[Event] = []
        if not plugin_runs:
            with closed_after((feed := XidFeed(stored)).log):
                events = feed.take((), observed)
            by_nodes = observed.devices if self.config.device_delivery != "runtime" else ()
            offered = [device for device in by_nodes if not is_ignored(device, self.config)]
            observed = replace(
                observed,
                kernel_log=feed.position(stored.kernel_log, moved=True),
                foreign=find_foreign(observed, scan.large_processes, None, self.config),
                obstacles=node_problems(offered, before_mending=True),
            )
        return assess(observed, events, intent, self.config, clock.now(observed)).applied_to(
            observed
        )

    def current_gpus(self) -> Observed:
        """The GPUs, without touching the driver if the plugin is running."""
        if self.store.read_status() and (observed := self.store.read_observed()).cards:
            return observed
        observed, scan = self.scan()
        if scan.outage and not observed.cards:
            raise DriverError(scan.outage)
        return observed

    def node(self, observed: Observed) -> NomadNode:
        node = NomadNode(self.http)
        node.prove(observed.uuids_of(observed.gpus))
        return node

    def stop(self, node: NomadNode, allocation: Allocation, cause: Cause, reason: str) -> None:
        node.stop(allocation)
        if allocation.kind == "sysbatch":
            reason += "; Nomad does not rerun a sysbatch job, so change and submit the job again"
        self.store.history.record(
            "stop",
            str(allocation),
            reason,
            cause=cause.value,
            allocation=allocation.id,
            namespace=allocation.namespace,
            job=allocation.job,
            devices=",".join(grant.id for grant in allocation.grants),
            node=node.id,
        )

    def await_plugin(self, released: Collection[str] = ()) -> bool:
        """Wait until the stored state is in force. False if the plugin is not running.

        The `released` GPUs are then free of MPS, and closed if the state asks for that.
        """
        intent = self.store.read_intent()
        to_be_closed = {uuid for uuid in released if intent.is_released(uuid)}
        deadline = time.monotonic() + _PLUGIN_WAIT
        while status := self.store.read_status():
            in_the_way = to_be_closed & set(status.held) or set(released) & set(status.under_mps)
            if status.revision >= intent.revision and not in_the_way:
                if to_be_closed and status.hiding_problem:
                    self.report(f"Note: {status.hiding_problem}")
                return True
            if time.monotonic() > deadline:
                raise RefusedError(
                    f"the plugin (pid {status.pid}) has not taken up the change, which is stored; "
                    "Nomad's log may say why"
                )
            time.sleep(0.05)
        if released:
            intent = self.store.read_intent()
            mps.stop_all(self.config.state_dir, lambda r: is_freed(r.gpu.uuid, r.device, intent))
        return False
