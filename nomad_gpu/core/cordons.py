"""How a GPU's cordon changes when it is cordoned again, drained, or lifted by its reason."""

from dataclasses import replace

from nomad_gpu.core.records import Cordon
from nomad_gpu.core.requests import Run

NO_REASON = "no reason given"


def cordoned(earlier: Cordon | None, reason: str | None, now: float) -> Cordon:
    """After `cordon`. With no reason, an earlier cordon keeps its own."""
    if earlier is None:
        return Cordon(reason or NO_REASON, now)
    # From here on the cordon is the operator's, and outlasts an unfinished reset.
    reset = earlier.reset and replace(earlier.reset, own_cordon=False)
    return replace(earlier, reason=reason or earlier.reason, reset=reset)


def drained(earlier: Cordon | None, run: Run, now: float) -> Cordon:
    """After a drain has begun. An earlier cordon keeps its reason, and outlasts the drain's."""
    reason = run.request.reason
    if earlier is None or (earlier.reset and earlier.reset.own_cordon and not earlier.reset.failed):
        return replace(cordoned(earlier, reason, now), drain=run)
    cordon = replace(cordoned(earlier, None, now), drain=run)
    if reason and reason != earlier.reason and not earlier.released:
        return replace(cordon, drained_for=reason)
    return cordon


def without_reason(cordon: Cordon, reason: str) -> Cordon | None:
    """What is left of a cordon once the part that has this reason is lifted."""
    others = [each for each in cordon.reasons if each != reason]
    if not others:
        return None
    if cordon.drained_for == reason:
        is_closed_for_reset = cordon.released and cordon.reset is not None
        return replace(cordon, drained_for=None, drain=None, released=is_closed_for_reset)
    if cordon.reason == reason:
        return replace(cordon, reason=others[0], drained_for=None)
    return cordon
