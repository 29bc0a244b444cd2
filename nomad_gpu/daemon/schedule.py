"""The timer of the full scans, which also says whether the standing session may do the next."""

import time
from collections.abc import Sequence

from nomad_gpu.backoff import Backoff
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.model import Scan
from nomad_gpu.nvidia import driver_files

SHORTEST_PERIOD = 1.0
_BACKOFF = Backoff(SHORTEST_PERIOD, 30.0)
_UNSURE_PERIOD = 10.0
_CONFIRMATIONS = 9  # periodic scans in the standing session, between those in a new one


class ScanSchedule:
    """The timer of the periodic scans. It runs faster while there is trouble."""

    def __init__(self, period: float) -> None:
        self.due = 0.0
        self.confirmations_left = 0
        self._period = max(period, SHORTEST_PERIOD)
        self._retry = SHORTEST_PERIOD
        self._scanned_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    @property
    def may_retry(self) -> bool:
        return time.monotonic() >= self._scanned_at + self._retry

    def scanned(self, scan: Scan, cards: Sequence[KnownGpu], call_failed: bool) -> None:
        retry_soon = call_failed or _may_pass(scan, cards)
        unsure = _would_miss_changes(scan)
        period = min(self._period, _UNSURE_PERIOD) if unsure else self._period
        wait = min(period, self._retry) if retry_soon else period
        self._retry = _BACKOFF.after(self._retry) if retry_soon else SHORTEST_PERIOD
        self._scanned_at = time.monotonic()
        self.due = self._scanned_at + wait
        self.confirmations_left = 0 if retry_soon or unsure or scan.failures else _CONFIRMATIONS

    def confirmed(self) -> None:
        self.confirmations_left -= 1
        self.due = time.monotonic() + self._period


def _may_pass(scan: Scan, cards: Sequence[KnownGpu]) -> bool:
    """Whether there is trouble whose end only a new session shows. Probes watch silent GPUs."""
    if scan.outage or any(not failure.is_silence for failure in scan.failures):
        return True
    return any(
        card.unlisted or card.erring_since or card.needs_reset or (card.problem and not card.silent)
        for card in cards
        if not (card.closed or card.missing)
    )


def _would_miss_changes(scan: Scan) -> bool:
    """Whether no session stays open, or a closed GPU could leave the numbering unseen."""
    if not scan.gpus:
        return False
    return not scan.kept_open or (bool(scan.closed) and not driver_files.lists_gpus())
