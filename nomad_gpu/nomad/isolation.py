"""Tells a failure to read one job, node or report from a failure of Nomad as a whole."""

from collections.abc import Callable
from typing import TypeVar

from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp

T = TypeVar("T")


def by_itself(http: NomadHttp, read: Callable[[], T]) -> T:
    """What `read` returns. Raises UnjudgedError if it keeps failing while the leader answers.

    An outage, or a token that no longer works, is raised as the NomadError that it is.
    """
    try:
        return read()
    except NomadError as error:
        if is_silence(error):
            raise
    http.get("/v1/evaluations", object, namespace="*", per_page=1)
    try:
        return read()
    except NomadError as error:
        if is_silence(error):
            raise
        if error.status in (301, 307):  # older agents tidy a path that has `//` or `..` in it
            fix = "give it an id that is a tidy path, or upgrade Nomad"
            raise UnjudgedError("this Nomad cannot be asked for its id", fix=fix) from None
        said = f"Nomad answers: {error.answer}" if error.answer else error.cause
        raise UnjudgedError(f"it cannot be read: {said}", may_pass=error.is_transient) from None


def is_silence(error: NomadError) -> bool:
    """Whether Nomad gave no answer at all, which says nothing of what was asked for."""
    return error.status is None and error.is_transient
