"""Decides with which token the cluster is read for each viewer.

Only Nomad decides what a token sees. So viewers share a reading only if Nomad says that their
tokens have the same rights, and all the readings take turns at one pace.
"""

import time
from collections.abc import Hashable
from functools import lru_cache, partial
from typing import NamedTuple

from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.usage.hours import Account, Period
from nomad_gpu.nomad.acl import USER_POLICY_FIX, rights_of
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.readings import NodeStats, read_stats
from nomad_gpu.ui.shared_reads import Latest, Pace, SharedRead
from nomad_gpu.workflows.reports.cluster import REST, ClusterReader
from nomad_gpu.workflows.usage.from_nomad import read_account

_MOST_TOKENS, _MOST_AUDIENCES, _MOST_NODES = 256, 64, 64  # that are remembered
_CHECKED_EVERY = 10.0  # a viewer's token, which may have been deleted
_TRUSTED_FOR = 60.0  # likewise, while Nomad cannot be asked
_HOURS_EVERY = 60.0
_HOURS_SINCE = 30 * 86400.0  # as in `usage`


class _Paces(NamedTuple):
    """The paces of all viewers together."""

    cluster: Pace
    stats: Pace
    hours: Pace


class Audience:
    """What is read for the viewers who may see the same."""

    def __init__(self, http: NomadHttp, paces: _Paces) -> None:
        self.cluster = SharedRead(ClusterReader(http, Targets()).read, paces.cluster)
        self.hours = SharedRead(partial(_read_hours, http), paces.hours, _HOURS_EVERY)

        @lru_cache(_MOST_NODES)
        def stats_of(node_id: str) -> SharedRead[NodeStats]:
            return SharedRead(partial(read_stats, http, node_id), paces.stats)

        self.stats_of = stats_of


class Audiences:
    """Finds each viewer's audience. `own` is that of the token in `http`, which is the caller's."""

    def __init__(self, http: NomadHttp) -> None:
        self._http = http
        # The cluster rests for longer than in `top`, which leaves time for the other two.
        self._paces = _Paces(Pace(2.0, REST + 2), Pace(1.0, REST), Pace(2.0, 10 * REST))
        self._check_of = lru_cache(_MOST_TOKENS)(self._new_check)
        self._audience_of = lru_cache(_MOST_AUDIENCES)(self._new_audience)
        self.own = Audience(http, self._paces)

    def of(self, secret: str) -> Latest[Audience]:
        """The audience of a viewer's token, once Nomad has accepted that. It may be empty."""
        check = self._check_of(secret).latest()
        if check.value is None or time.time() > check.read_at + _TRUSTED_FOR:
            return Latest(error=check.error, is_overdue=check.is_overdue)
        audience, variables = self._audience_of(check.value)
        # It is read with a token that is still in use, or with none if there are no ACLs.
        variables["NOMAD_TOKEN"] = "" if check.value == (None,) else secret
        return Latest(audience)

    def _new_check(self, secret: str) -> SharedRead[tuple[Hashable]]:
        http = self._http.with_token_from({"NOMAD_TOKEN": secret}, USER_POLICY_FIX)
        return SharedRead(lambda: (rights_of(http),), Pace(2.0), _CHECKED_EVERY)

    def _new_audience(self, rights: Hashable) -> tuple[Audience, dict[str, str]]:
        variables: dict[str, str] = {}
        http = self._http.with_token_from(variables, USER_POLICY_FIX)
        return Audience(http, self._paces), variables


def _read_hours(http: NomadHttp) -> Account:
    now = time.time()
    return read_account(http, Period(now - _HOURS_SINCE, now), "namespace")
