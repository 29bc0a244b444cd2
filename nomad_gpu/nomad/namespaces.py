"""Reads the teams' settings from the namespaces' meta."""

import msgspec

from nomad_gpu.cluster.teams.settings import Team, team_of
from nomad_gpu.nomad.http import NomadHttp, any_server


class _Namespace(msgspec.Struct):
    """A namespace in the list of them."""

    Name: str
    Meta: dict[str, str] | None = None


def read_teams(http: NomadHttp, stale: bool = True) -> dict[str, Team]:
    """The settings of each namespace in which the token has any right."""
    listed = http.get("/v1/namespaces", list[_Namespace], **any_server(stale))
    return {each.Name: team_of(each.Name, each.Meta or {}) for each in listed}
