"""Decides with which token the cluster is read for each viewer.

Only Nomad decides what a token sees. So viewers share a reading only if Nomad says that their
tokens have the same rights, and all the readings take turns at one pace.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.usage.hours import USUAL_PERIOD, Account, Period
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.acl import USER_POLICY_FIX, Rights, rights_of
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.nomad.readings import NodeStats, read_stats
from nomad_gpu.ui.shared_reads import Latest, Pace, SharedRead
from nomad_gpu.workflows.reports.cluster import REST, ClusterReader, ClusterReading
from nomad_gpu.workflows.reports.queue import QueueReport, read_queue
from nomad_gpu.workflows.usage.from_nomad import read_account

T = TypeVar("T")

_MOST_TOKENS, _MOST_AUDIENCES, _MOST_NODES = 256, 64, 64  # that are remembered
_CHECKED_EVERY = 10.0  # a viewer's token, which may have been deleted
_TRUSTED_FOR = 60.0  # likewise, while Nomad cannot be asked
_HOURS_EVERY = 60.0


class _Paces(NamedTuple):
    """The paces of all viewers together."""

    cluster: Pace
    advice: Pace
    stats: Pace
    hours: Pace
    tokens: Pace


class Audience:
    """What is read for the viewers who have those rights. With None, `http`'s own token reads."""

    def __init__(self, http: NomadHttp, paces: _Paces, rights: Rights | None) -> None:
        self.seen_at: dict[str, float] = {}  # by each viewer's Secret ID
        self.views: dict[object, str] = {}  # as lately drawn, by all that they were drawn from
        self._http, self._paces, self._rights = http, paces, rights
        self.cluster = self._shared(_cluster_reader, paces.cluster)
        self.advice = self._shared(_advice_reader, paces.advice)
        self.hours = self._shared(lambda h: partial(_read_hours, h), paces.hours, _HOURS_EVERY)
        self.stats_of = lru_cache(_MOST_NODES)(self._new_stats)

    def _new_stats(self, node_id: str) -> SharedRead[NodeStats]:
        return self._shared(lambda http: partial(read_stats, http, node_id), self._paces.stats)

    def _shared(
        self, reader: Callable[[NomadHttp], Callable[[], T]], pace: Pace, every: float = 0.0
    ) -> SharedRead[T]:
        if self._rights is None:
            return SharedRead(reader(self._http), pace, every)
        variables: dict[str, str] = {}
        http = self._http.with_token_from(variables, USER_POLICY_FIX)
        read = reader(http)

        def read_as_a_viewer() -> T:
            self._pick_token(http, variables)
            return read()

        return SharedRead(read_as_a_viewer, pace, every)

    def _pick_token(self, http: NomadHttp, variables: dict[str, str]) -> None:
        """Gives `http` the token of the latest viewer who still has just these rights."""
        newest_first = sorted(self.seen_at.copy().items(), key=lambda each: -each[1])
        for secret, seen_at in newest_first[1:]:
            if time.monotonic() > seen_at + _TRUSTED_FOR:  # that viewer has left
                self.seen_at.pop(secret, None)
        for secret, _ in newest_first:
            variables["NOMAD_TOKEN"] = secret
            with suppress(ForbiddenError):
                if rights_of(http) == self._rights:
                    return
        raise ForbiddenError("the token is no longer valid", 403, fix=USER_POLICY_FIX)


class Audiences:
    """Finds each viewer's audience. `own` is that of the token in `http`, which is the caller's."""

    def __init__(self, http: NomadHttp) -> None:
        # The cluster's rest is longer than in `top`, whose readings also sum up every node.
        paces = _Paces(
            cluster=Pace(2.0, 2 * REST),
            advice=Pace(10.0, 5 * REST),
            stats=Pace(1.0, REST),
            hours=Pace(2.0, 10 * REST),
            tokens=Pace(0.02),
        )
        self._http, self._paces = http, paces
        self._check_of = lru_cache(_MOST_TOKENS)(self._new_check)
        self._audience_of = lru_cache(_MOST_AUDIENCES)(partial(Audience, http, paces))
        self.own = Audience(http, paces, None)

    def of(self, secret: str) -> Latest[Audience]:
        """The audience of a viewer's token, which may be empty, once Nomad has accepted that."""
        check = self._check_of(secret).latest()
        if check.value is None or check.age > _TRUSTED_FOR:
            return Latest(error=check.error)
        audience = self._audience_of(check.value)
        audience.seen_at[secret] = time.monotonic()
        return Latest(audience)

    def _new_check(self, secret: str) -> SharedRead[Rights]:
        http = self._http.with_token_from({"NOMAD_TOKEN": secret}, USER_POLICY_FIX)
        return SharedRead(partial(rights_of, http), self._paces.tokens, _CHECKED_EVERY)


def _cluster_reader(http: NomadHttp) -> Callable[[], ClusterReading]:
    return ClusterReader(http, Targets()).read


def _advice_reader(http: NomadHttp) -> Callable[[], QueueReport]:
    """Reads who is in the way, which takes far longer than the rest of the queue."""
    return partial(read_queue, http, None, QueueReader(http), with_findings=True)


def _read_hours(http: NomadHttp) -> Account:
    now = time.time()
    return read_account(http, Period(now - USUAL_PERIOD, now), "namespace", with_waits=False)
