"""The election of one holder among many candidates, by the lock on a Nomad variable.

A candidate that has lost waits on the variable, and tries again only when the lock is released
or after five minutes. So a large fleet costs the servers few writes.
"""

import random
import secrets
import time
from contextlib import suppress

from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import LONGEST_WAIT
from nomad_gpu.nomad.variables import Document, Variables

_RENEWAL = 4.0  # Nomad takes the lock away after twice its TTL, which is 10 s at the least
_SPREAD = 1.0  # of the candidates' tries, once the lock is free


class Election:
    """One candidate."""

    def __init__(self, variables: Variables, path: str) -> None:
        self._variables, self._path = variables, path
        self._lock: str | None = None  # its id, while this candidate has it
        self._renewed_at = 0.0
        self._lost_to: Document | None = None  # the variable, as it was before a try that failed

    def is_won(self) -> bool:
        """Keeps the lock, or tries for it. A candidate that has lost first waits for its chance."""
        if self._lock is None:
            self._await_vacancy()
            before = self._variables.read(self._path)
            self._lock = self._variables.lock(self._path, claim=secrets.token_hex(8))
            self._renewed_at, self._lost_to = time.monotonic(), None if self._lock else before
        elif time.monotonic() >= self._renewed_at + _RENEWAL:
            if not self._variables.renew(self._path, self._lock):
                self._lock = None
            self._renewed_at = time.monotonic()
        return self._lock is not None

    def resign(self) -> None:
        lock, self._lock = self._lock, None
        with suppress(NomadError):  # it expires by itself
            if lock:
                self._variables.unlock(self._path, lock)

    def _await_vacancy(self) -> None:
        """Waits until the lock may be free.

        Only a management token is shown the lock. But a new holder writes a new claim, so a change
        that leaves the claim as it was is a release.
        """
        seen, self._lost_to = self._lost_to, None  # after an error, it may have come free unseen
        while seen:
            self._variables.watch(self._path, seen.index, LONGEST_WAIT)
            time.sleep(random.uniform(0, _SPREAD))
            latest = self._variables.read(self._path)
            if latest is None or latest.json == seen.json:
                return
            seen = latest
