"""Errors, split by who can put them right. Each has its cause and, if known, its fix as fields."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import TypeVar

_Error = TypeVar("_Error", bound="NomadGpuError")

_GPU_IS_LOST = 15  # NVML's return code


@dataclass(frozen=True)
class Problem:
    """Something that is wrong, and what puts it right. A warning is one, and an error has one."""

    cause: str
    fix: str = ""

    def within(self, context: str) -> Problem:
        """The same problem, with where it happened put before its cause."""
        return Problem(f"{context}: {self.cause}", self.fix)

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}" if self.fix else self.cause


class NomadGpuError(Exception):
    """An expected failure, shown as one message and never as a traceback."""

    def __init__(self, cause: str, *, fix: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix

    @property
    def problem(self) -> Problem:
        return Problem(self.cause, self.fix)

    def within(self: _Error, context: str) -> _Error:
        """The same error, with where it happened put before its cause."""
        error = copy.copy(self)
        error.cause = f"{context}: {self.cause}"
        return error

    def __str__(self) -> str:
        return str(self.problem)


class ConfigError(NomadGpuError):
    """The operator's configuration is wrong."""


class RefusedError(NomadGpuError):
    """The request cannot be met on this node as it is now."""


class OverdueError(RefusedError):
    """A drain's time is up, and the work that it may not stop was left running."""


class NoMatchError(RefusedError):
    """A layout is for none of this node's GPUs."""


class DriverError(NomadGpuError):
    """The NVIDIA driver answered with an error."""

    def __init__(self, cause: str, code: int | None = None, *, fix: str = "") -> None:
        super().__init__(cause, fix=fix)
        self.code = code

    @property
    def is_silence(self) -> bool:
        """Whether the GPU is lost or hung."""
        return self.code == _GPU_IS_LOST or isinstance(self, HungError)


class NoAnswerError(DriverError):
    """The driver hung, or took the child process down. That session is over."""


class HungError(NoAnswerError):
    """The driver did not answer before the deadline."""


class ChildDiedError(NoAnswerError):
    """The child process ended: the driver crashed it, or someone killed it."""


class NoDriverError(DriverError):
    """The driver does not answer, and no GPU has ever been seen here, as on a laptop."""


class NotListedError(DriverError):
    """No GPU that the session can see has the wanted UUID."""


class CannotHideError(DriverError):
    """A session cannot be kept from opening some GPUs."""


class NomadError(NomadGpuError):
    """Nomad cannot be reached, or refused a request.

    For a refusal, `status` is the HTTP status and `answer` is Nomad's own text, with none of ours.
    `connection_refused` says that nothing listens at the address. `is_transient` says that the same
    request may work later with nothing put right, and that a write may have happened even so.
    """

    def __init__(
        self,
        cause: str,
        status: int | None = None,
        *,
        fix: str = "",
        answer: str = "",
        connection_refused: bool = False,
        is_transient: bool = False,
    ) -> None:
        super().__init__(cause, fix=fix)
        self.status = status
        self.answer = answer
        self.connection_refused = connection_refused
        self.is_transient = is_transient


class ForbiddenError(NomadError):
    """The token may not do that, or is not a valid one (status 403)."""


class NotFoundError(NomadError):
    """Nomad has no such thing (status 404)."""


class StateError(NomadGpuError):
    """Something in state_dir cannot be read or written."""


class BusyError(RefusedError):
    """Something else is using the GPU or changing it. Trying again later can work."""


class CalledOffError(RefusedError):
    """What allocations were being moved for is no longer asked for."""

    def __init__(
        self,
        cause: str = "the cordon or the layout that this was for has since been lifted or changed, "
        "so nothing more was stopped",
    ) -> None:
        super().__init__(cause)


class ModePendingError(DriverError):
    """The driver took the new MIG mode, but could not switch to it."""
