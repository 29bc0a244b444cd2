"""Reads what the host itself says of the GPUs: its kernel log, its /dev nodes and its processes."""

from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.advance import News
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import is_ignored
from nomad_gpu.errors import Problem
from nomad_gpu.model import Device, Process
from nomad_gpu.nvidia.device_nodes import dev_file_problems
from nomad_gpu.workflows.foreign import ForeignWatch
from nomad_gpu.workflows.xid_feed import XidFeed


class HostWatch:
    """Adds the host's news to the driver's, for the monitor, or for the CLI while no plugin runs.

    It carries on from where `stored` stopped. `mends_dev_files` says whether its owner makes the
    /dev files that are missing; if not, those that the plugin would make do not count.
    """

    def __init__(self, stored: Observed, config: Config, mends_dev_files: bool) -> None:
        self.xids = XidFeed(stored)
        self._config, self._mends_dev_files = config, mends_dev_files
        self._foreign_watch = ForeignWatch(config)
        self._foreign: dict[str, str] | None = None  # found since the last pass

    def look_for_foreign(
        self,
        observed: Observed,
        large_processes: Sequence[Process],
        allocations: Sequence[Allocation] | None,
    ) -> None:
        """Finds the foreign processes, for the next pass. `allocations` is all of them, or None."""
        self._foreign = self._foreign_watch.look(observed, large_processes, allocations)

    def differs_from(self, observed: Observed) -> bool:
        """Whether a pass would learn of other foreign processes, or trouble with /dev files."""
        if self._foreign is not None and self._foreign != observed.foreign:
            return True
        return self._dev_file_problems(observed) != observed.node_problems

    def added_to(
        self,
        news: News,
        observed: Observed,
        intent: Intent,
        now: float,
        large_processes: Sequence[Process] | None,
    ) -> News:
        """The news, complete for `advance`. `large_processes` is None if they were not listed."""
        if news.scan:  # what the host says is matched to the GPUs as they will be after the pass
            observed = observed.with_scan(news.scan, intent, now)
        has_logged = self.xids.has_news()
        events = self.xids.take(news.events, observed)
        position = self.xids.position(observed.kernel_log, moved=has_logged or bool(events))
        if large_processes is not None:
            allocations = news.allocations if news.all_visible else None
            self.look_for_foreign(observed, large_processes, allocations)
        foreign, self._foreign = self._foreign, None
        return replace(
            news,
            events=events,
            kernel_log=position,
            foreign=foreign,
            dev_file_problems=self._dev_file_problems(observed),
        )

    def close(self) -> None:
        self.xids.log.close()

    def _dev_file_problems(self, observed: Observed) -> dict[str, Problem]:
        if not self._config.containers_need_dev_files:
            return {}
        devices = readable_devices(observed, self._config)
        return dev_file_problems(devices, before_mending=not self._mends_dev_files)


def readable_devices(observed: Observed, config: Config) -> list[Device]:
    """The devices whose /dev files matter: those that are not ignored, on cards that answer."""
    cards = (card for card in observed.cards if not card.problem)
    return [each for card in cards for each in card.gpu.devices if not is_ignored(each, config)]
