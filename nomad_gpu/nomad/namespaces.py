"""Reads the namespaces, whose meta has the teams' settings."""

import msgspec

from nomad_gpu.cluster.teams.settings import Team, team_of
from nomad_gpu.nomad.http import NomadHttp, any_server


class _Namespace(msgspec.Struct):
    """A namespace in the list of them."""

    Name: str
    CreateIndex: int = 0
    Meta: dict[str, str] | None = None


def read_teams(http: NomadHttp, stale: bool = True) -> dict[str, Team]:
    """The settings of each namespace in which the token has any right."""
    return {each.Name: team_of(each.Name, each.Meta or {}) for each in _listed(http, stale)}


def number_of(http: NomadHttp, namespace: str) -> int:
    """The index at which a namespace was created, or 0 if the token has no right in it."""
    return next((e.CreateIndex for e in _listed(http, stale=False) if e.Name == namespace), 0)


def _listed(http: NomadHttp, stale: bool) -> list[_Namespace]:
    return http.get("/v1/namespaces", list[_Namespace], **any_server(stale))
