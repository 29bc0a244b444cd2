"""The Nomad token's lifetime, and the warning that comes before it expires."""

from dataclasses import dataclass
from datetime import datetime

import msgspec

from nomad_gpu.errors import ForbiddenError, NomadError, NotFoundError, Problem
from nomad_gpu.nomad.acl import ACLS_ARE_OFF
from nomad_gpu.nomad.http import OWN_TOKEN, NomadHttp
from nomad_gpu.text import timestamp

_LEAST_NOTICE = 3600.0
_MOST_NOTICE = 7 * 24 * 3600.0


class _TokenAnswer(msgspec.Struct):
    """The part of a token that says how long it lasts."""

    CreateTime: datetime | None = None
    ExpirationTime: datetime | None = None


@dataclass(frozen=True)
class Lifetime:
    """When a token was made and when it expires, by the servers' wall clock."""

    start: float
    end: float
    file: str = ""  # the one that it was read from, if any

    def warning(self, now: float) -> Problem | None:
        """It comes in the last quarter of the token's life, but from an hour to a week ahead.

        Its words do not change as time passes, so that a log has it once.
        """
        notice = min(max((self.end - self.start) / 4, _LEAST_NOTICE), _MOST_NOTICE)
        if now < self.end - notice:
            return None
        file = self.file or "nomad.token_file"
        return Problem(
            f"the Nomad token expires at {timestamp(self.end)}, and then no allocation can be "
            "moved off a GPU",
            f"put a new one in {file}, which is read again with no restart",
        )


def lifetime(http: NomadHttp) -> Lifetime | None:
    """None if the token never expires, if ACLs are off, or if Nomad will not describe the token.

    Raises NomadError if Nomad cannot be asked.
    """
    try:
        token = http.get(OWN_TOKEN, _TokenAnswer)
    except NomadError as error:
        # A token that is refused, as one that has expired is, is reported by every other request.
        if isinstance(error, ForbiddenError | NotFoundError) or ACLS_ARE_OFF in error.answer:
            return None
        raise
    if token.CreateTime is None or token.ExpirationTime is None:
        return None
    return Lifetime(token.CreateTime.timestamp(), token.ExpirationTime.timestamp(), http.token.file)


def expiry_warning(http: NomadHttp, now: float) -> str | None:
    """The cause and the fix if the token expires soon after `now`, which is by the wall clock."""
    life = lifetime(http)
    warning = life.warning(now) if life else None
    return str(warning) if warning else None
