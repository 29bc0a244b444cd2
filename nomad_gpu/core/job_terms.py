"""What a job says of how it may be treated once it holds GPUs: its priority, and its meta."""

from collections.abc import Mapping
from typing import NamedTuple

from nomad_gpu.core.run_limits import TIME_LIMIT, limit_in

MOVABLE, ALL_OR_NOTHING = "gpu_movable", "gpu_all_or_nothing"  # the keys

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class JobTerms(NamedTuple):
    """The terms of one job."""

    priority: int = 50
    movable: bool | None = None  # None: it may be moved if it stays up, and may be preempted
    all_or_nothing: bool = False
    time_limit: float = 0.0  # in seconds, or 0 if it has none


def terms_of(kind: str, priority: int, meta: Mapping[str, str]) -> JobTerms:
    """The terms of a job of that type. A key that cannot be read counts as the careful choice."""
    movable = _word(meta, MOVABLE)
    return JobTerms(
        priority,
        movable in _YES if movable else None,
        _word(meta, ALL_OR_NOTHING) not in ("", *_NO),
        limit_in(meta, TIME_LIMIT) if kind == "batch" and TIME_LIMIT in meta else 0.0,
    )


def unreadable_keys(meta: Mapping[str, str]) -> list[str]:
    """The keys that are set, but to neither true nor false."""
    return [key for key in (MOVABLE, ALL_OR_NOTHING) if _word(meta, key) not in ("", *_YES, *_NO)]


def _word(meta: Mapping[str, str], key: str) -> str:
    return meta.get(key, "").strip().lower()
