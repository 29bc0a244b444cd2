"""Reads since when jobs have been blocked, from the evaluations that Nomad still has."""

import msgspec

from nomad_gpu.nomad.http import NomadHttp, any_server

_PAGE_SIZE = 2000
# Nomad makes such an evaluation when it finds no place, and places the job by it when there is one.
_ONCE_BLOCKED = 'TriggeredBy == "queued-allocs" or TriggeredBy == "max-plan-attempts"'


class _Evaluation(msgspec.Struct):
    """An evaluation that is blocked, or once was."""

    ID: str
    CreateIndex: int
    CreateTime: int  # in nanoseconds
    PreviousEval: str = ""


def read_blocked_since(http: NomadHttp) -> dict[str, float]:
    """By each evaluation that was blocked, when the first of its unbroken line of those was."""
    query = {"namespace": "*", "filter": _ONCE_BLOCKED, **any_server(True)}
    since: dict[str, float] = {}
    listed = http.each("/v1/evaluations", _Evaluation, _PAGE_SIZE, **query)
    for each in sorted(listed, key=lambda each: each.CreateIndex):
        since[each.ID] = since.get(each.PreviousEval, each.CreateTime / 1e9)
    return since
