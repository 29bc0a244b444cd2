"""Reads what the jobs that hold GPUs say of themselves. Nomad's lists of allocations lack that."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.core.allocations import Allocation, GroupKey
from nomad_gpu.core.job_terms import JobTerms, terms_of
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad.deployments import read_replacements
from nomad_gpu.nomad.http import NomadHttp, any_server
from nomad_gpu.nomad.isolation import by_itself, is_silence
from nomad_gpu.nomad.job_list import MOST_ASKED_SINGLY, live_jobs
from nomad_gpu.nomad.job_spec import translated
from nomad_gpu.nomad.jobs import read_job

K = TypeVar("K")
T = TypeVar("T")

_MOST_JOBS, _MOST_SERVICES = 200, 50  # that are read one by one in one look
_TERMS_LAST = 600.0  # a change of job that matters here shows in its allocations' version
_REPLACEMENT_LASTS = 30.0  # but one of its deployment does not


@dataclass(frozen=True)
class _Known(Generic[T]):
    """What was read for the allocations of one version of a job, and when."""

    version: int
    at: float
    value: T | None  # None if it could not be read


class RunningReader:
    """Reads the holders' jobs, again and again. Each is read anew only if it may have changed."""

    def __init__(self, http: NomadHttp, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.has_read_all = True  # false if the latest look left some jobs for the next
        self._http, self._monotonic = http, monotonic
        self._terms: dict[tuple[str, str], _Known[JobTerms]] = {}
        self._replacements: dict[GroupKey, _Known[Ask]] = {}

    def read(self, nodes: Sequence[Node], with_replacements: bool = True) -> Running:
        holders = [a for node in nodes for a in node.allocations if a.grants and a.namespace]
        holders.sort(key=lambda each: each.job_version)  # so that the newest stands for its job
        self._read_terms({each.group_key[:2]: each for each in holders})
        services = {a.group_key: a for a in holders if a.kind == "service" and with_replacements}
        self._read_replacements(services)
        return Running(
            {key: known.value for key, known in self._terms.items() if known.value},
            {key: known.value for key, known in self._replacements.items() if known.value},
        )

    def _read_terms(self, holders: dict[tuple[str, str], Allocation]) -> None:
        now = self._monotonic()
        self._terms = _still_held(self._terms, holders)
        due = _due(self._terms, holders, now - _TERMS_LAST)
        listed = self._listed() if len(due) > MOST_ASKED_SINGLY else {}
        singly = [key for key in due if key not in listed][:_MOST_JOBS]
        found = {key: self._terms_of(*key) for key in singly}
        found |= {key: listed[key] for key in due if key in listed}
        for key, terms in found.items():
            self._terms[key] = _Known(holders[key].job_version, now, terms)
        self.has_read_all = self._terms.keys() >= holders.keys()

    def _read_replacements(self, services: dict[GroupKey, Allocation]) -> None:
        now = self._monotonic()
        self._replacements = _still_held(self._replacements, services)
        for key in _due(self._replacements, services, now - _REPLACEMENT_LASTS)[:_MOST_SERVICES]:
            ask = read_replacement(self._http, services[key])
            self._replacements[key] = _Known(services[key].job_version, now, ask)
        self.has_read_all &= self._replacements.keys() >= services.keys()

    def _listed(self) -> dict[tuple[str, str], JobTerms]:
        """The terms of the jobs that the token may list."""
        try:
            return {
                (job.Namespace, job.ID): terms_of(job.Type, job.Priority, job.Meta or {})
                for job in live_jobs(self._http, meta="true", **any_server(True))
            }
        except NomadError as error:
            if is_silence(error):
                raise
            return {}

    def _terms_of(self, namespace: str, job_id: str) -> JobTerms | None:
        with suppress(RefusedError):
            if spec := read_job(self._http, namespace, job_id, stale=True):
                return translated(spec).terms
        return None


def _still_held(known: dict[K, _Known[T]], holders: dict[K, Allocation]) -> dict[K, _Known[T]]:
    """What is known of the versions that still run."""
    return {
        key: each
        for key, each in known.items()
        if key in holders and each.version == holders[key].job_version
    }


def _due(known: dict[K, _Known[T]], holders: dict[K, Allocation], before: float) -> list[K]:
    """Those that have not been read since that time, the longest unread first."""
    read_at = {key: known[key].at if key in known else -math.inf for key in holders}
    return sorted((key for key in holders if read_at[key] < before), key=lambda key: read_at[key])


def read_replacement(http: NomadHttp, allocation: Allocation) -> Ask | None:
    """The ask for an allocation's replacement, unless that cannot be judged or needs no GPU."""
    with suppress(RefusedError):
        asks = by_itself(http, partial(read_replacements, http, [allocation], True))
        return next((ask for ask in asks if ask.group.requests), None)
    return None
