"""The pace of the allocation watch: how soon it may read the node's allocations again.

Nomad sends all of them, each with its whole job, whenever any one changes. So the pause grows with
the answer, which bounds what one node can cost the servers however busy it is.
"""

SHORTEST = 0.5  # so that a small node's changes still come in batches
_LONGEST = 120.0
_USUAL_RATE = 50_000  # bytes a second
_URGENT_RATE = 1_000_000


def pause_after(size: int, is_urgent: bool = False) -> float:
    """The seconds to wait after an answer of that many bytes."""
    return min(max(size / (_URGENT_RATE if is_urgent else _USUAL_RATE), SHORTEST), _LONGEST)
