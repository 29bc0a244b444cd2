"""This node as a workflow sees it: its config, its state_dir, its plugin and its Nomad agent."""

from collections.abc import Callable, Collection
from contextlib import closing as closed_after
from dataclasses import dataclass, field, replace

from nomad_gpu.config import Config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.closing import Closing, to_close
from nomad_gpu.core.records import Intent, Observed, PluginStatus
from nomad_gpu.core.sharing.mps import is_freed
from nomad_gpu.errors import BusyError, NoDriverError, NomadError, RefusedError
from nomad_gpu.model import Scan
from nomad_gpu.nomad.acl import require_every_namespace
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.scan import scan_once
from nomad_gpu.state.store import Store
from nomad_gpu.waiting import Retry, wait_for
from nomad_gpu.workflows import clock, mps
from nomad_gpu.workflows.host_watch import HostWatch

_PLUGIN_WAIT = 180.0  # it may have to wake every GPU first
_LONGEST_CHANGE = 180.0  # on demand, which usually takes a few seconds


@dataclass(frozen=True)
class NomadAccessResult:
    """How much of Nomad can be seen from here."""

    node: NomadNode | None
    problem: str = ""  # why some allocations may be unknown
    may_pass: bool = False  # the problem is transient
    retry: Retry = field(default_factory=Retry)

    def require_all(self, force: bool) -> None:
        """Raises unless every allocation can be seen, or that does not matter."""
        if self.problem and not force:
            raise (BusyError if self.may_pass else RefusedError)(
                f"cannot tell which allocations use the GPU: {self.problem}. Nothing was changed",
                fix="--force goes on regardless",
            )

    def holders(self) -> list[Allocation]:
        """The node's live allocations that have devices, as far as they can be seen."""
        allocations = self.retry.ask(self.node.allocations) if self.node else []
        return [each for each in allocations if each.alive]

    def users_of(self, uuids: Collection[str]) -> list[Allocation]:
        return [each for each in self.holders() if each.uses(uuids)]


class LocalNode:
    """What a workflow works with. `report` is told of its progress. Each thread has its own."""

    def __init__(
        self,
        config: Config,
        report: Callable[[str], None],
        warn: Callable[[str], None] | None = None,
    ) -> None:
        self.config = config
        self.report = report
        self.warn = warn or report
        self.store = Store(config.state_dir)
        self.http = NomadHttp(config.nomad)

    def current_gpus(self) -> Observed:
        """The GPUs, without touching the driver if the plugin is running."""
        return self.current_gpus_and_failures()[0]

    def current_gpus_and_failures(self) -> tuple[Observed, dict[int, str]]:
        """The GPUs, and why each one that could not be read failed, by index."""
        if (status := self.store.read_status()) and (stored := self.store.read_observed()).cards:
            return stored, status.unreadable
        observed, scan = self.scan()
        if scan.outage and not observed.cards:
            raise NoDriverError(scan.outage.cause, fix=scan.outage.fix)
        return observed, {failure.index: failure.why for failure in scan.failures}

    def scan(self) -> tuple[Observed, Scan]:
        """What the plugin has stored, brought up to date by a scan that opens no closed GPU."""
        intent = self.store.read_intent()
        stored = self.store.read_observed()  # last, so that the store's warnings are about it
        status = self.store.read_status()
        scan = scan_once(stored.cards, self.closing(stored, intent, status))
        return self.with_scan(stored, scan, intent, plugin_runs=status is not None), scan

    def with_scan(
        self, stored: Observed, scan: Scan, intent: Intent, plugin_runs: bool
    ) -> Observed:
        """What the plugin would make of a scan. While one runs, its word on the host is taken."""
        observed = clock.with_clock(stored)
        news, now = News(scan, awaits_nomad=plugin_runs), clock.now(observed)
        if not plugin_runs:
            with closed_after(HostWatch(stored, self.config, mends_dev_files=False)) as host:
                news = host.added_to(news, observed, intent, now, scan.large_processes)
        return advance(observed, intent, news, self.config, now).observed

    def closing(self, stored: Observed, intent: Intent, status: PluginStatus | None) -> Closing:
        """What a command must leave closed: all that the plugin does, or would."""
        closing = to_close(stored.cards, intent, self.config, driver_files.epoch().boot)
        if status is None:  # then nothing else keeps the records up to date
            return replace(closing, wants_look=True)
        closed = {card.gpu.uuid for card in stored.cards if card.closed} - closing.spare
        silent = frozenset(card.gpu.uuid for card in stored.cards if card.silent)
        return Closing(closing.needed | closed, spare=closing.spare, silent=silent, busy=True)

    def node(self, observed: Observed) -> NomadNode:
        """The Nomad node behind the configured address, once it is proven to be this machine."""
        node = NomadNode(self.http)
        node.prove(observed.uuids_of(observed.gpus))
        return node

    def check_nomad_access(self, observed: Observed, seconds: float) -> NomadAccessResult:
        """Waits that long for Nomad to get over a transient error, here and in the result."""
        retry, node = Retry(seconds, self.report, lambda: bool(self.store.read_status())), None
        try:
            node = retry.ask(lambda: self.node(observed))
            retry.ask(lambda: require_every_namespace(self.http))
        except NomadError as error:
            return NomadAccessResult(node, str(error), error.is_transient, retry)
        return NomadAccessResult(node, retry=retry)

    def await_plugin(self, released: Collection[str] = ()) -> bool:
        """Waits until the stored intent is in force. False if the plugin is not running.

        The `released` GPUs are then free of MPS, and closed if the intent asks for that.
        """
        intent = self.store.read_intent()
        to_be_closed = {uuid for uuid in released if intent.is_released(uuid)}
        status: PluginStatus | None = None

        def has_followed_or_ended() -> bool:
            nonlocal status
            if (status := self.store.read_status()) is None:
                return True
            in_the_way = to_be_closed & set(status.held) or set(released) & set(status.under_mps)
            return status.revision >= intent.revision and not in_the_way

        in_time = wait_for(has_followed_or_ended, _PLUGIN_WAIT)
        if status is None:
            if released:
                self._stop_freed_daemons()
            return False
        if not in_time:
            raise RefusedError(
                f"the plugin (pid {status.pid}) has not taken up the change, which is stored",
                fix="Nomad's log may say why",
            )
        if to_be_closed and status.hiding_problem:
            self.report(f"Note: {status.hiding_problem}")
        return True

    def await_change_on_demand(self) -> bool:
        """Waits for such a change to end, and for the plugin to see it. False if there is none.

        It takes no lock, so any user can call it, and it holds up no later change.
        """

        def is_over() -> bool:
            intent = self.store.read_intent()
            return not any(intent.changes[uuid].is_on_demand for uuid in intent.changing)

        if is_over():
            return False
        self.report("Waiting for a change on demand to end")
        if not wait_for(is_over, _LONGEST_CHANGE):
            cause = f"a change on demand has not ended after {_LONGEST_CHANGE:g} s"
            raise BusyError(cause, fix="Nomad's log may say why")
        self.await_plugin()
        return True

    def _stop_freed_daemons(self) -> None:
        intent = self.store.read_intent()
        mps.stop_all(
            self.config.state_dir, lambda record: is_freed(record.gpu.uuid, record.device, intent)
        )
