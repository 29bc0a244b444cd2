"""The rules by which a GPU's cordon changes when it is cordoned again, drained, reset or lifted."""

from dataclasses import replace

from nomad_gpu.core.records import Cordon
from nomad_gpu.core.requests import Run

NO_REASON = "no reason given"
BEING_RESET = "being reset"


def cordoned(earlier: Cordon | None, reason: str | None, now: float) -> Cordon:
    """The cordon after `cordon`. The new reason, if there is one, comes before the earlier ones."""
    if earlier is None:
        return Cordon(reason or NO_REASON, now)
    # From here on the cordon is the operator's, and outlasts an unfinished reset.
    reset = earlier.reset and replace(earlier.reset, own_cordon=False)
    return replace(
        earlier,
        reason=reason or earlier.reason,
        other_reasons=() if _is_only_for_reset(earlier) else tuple(earlier.reasons),
        reset=reset,
    )


def drained(earlier: Cordon | None, run: Run, now: float) -> Cordon:
    """The cordon once a drain has begun. A drain with no reason takes that of an earlier cordon."""
    cordon = earlier or Cordon(run.request.reason or NO_REASON, now)
    reason = run.request.reason or (NO_REASON if _is_only_for_reset(cordon) else cordon.reason)
    drains = dict.fromkeys([*cordon.drained_for, reason])
    return replace(cordon, drain=run, drained_for=tuple(drains))


def covers(cordon: Cordon | None, reason: str | None) -> bool:
    """Whether to cordon with that reason would add nothing."""
    if cordon is None or _is_only_for_reset(cordon):
        return False
    return reason is None or reason in cordon.reasons


def is_drained_for(cordon: Cordon | None, reason: str | None) -> bool:
    """Whether a drain with that reason has finished."""
    if cordon is None or not cordon.released or cordon.drain:
        return False
    return (reason or cordon.reason) in cordon.drained_for


def after_reset(cordon: Cordon) -> Cordon | None:
    """What a reset leaves: an operator's cordon stays, but no longer keeps the GPU closed."""
    reasons = cordon.drained_for if _is_only_for_reset(cordon) else cordon.reasons
    return replace(cordon, reason=reasons[0], reset=None, released=False) if reasons else None


def without_reason(cordon: Cordon, reason: str) -> Cordon | None:
    """What is left of a cordon once the part that has this reason is lifted."""
    left = replace(cordon, drained_for=tuple(r for r in cordon.drained_for if r != reason))
    if not left.drained_for:
        left = replace(left, drain=None, released=cordon.released and cordon.reset is not None)
    elif cordon.drain and cordon.drain.request.reason == reason:
        left = replace(left, drain=None)
    if others := [each for each in cordon.reasons if each != reason]:
        return replace(left, reason=others[0], other_reasons=tuple(others[1:]))
    if cordon.reset and not cordon.reset.own_cordon:  # the unfinished reset still needs one
        reset = replace(cordon.reset, own_cordon=True)
        return replace(left, reason=BEING_RESET, other_reasons=(), reset=reset)
    return None


def _is_only_for_reset(cordon: Cordon) -> bool:
    return cordon.reset is not None and cordon.reset.own_cordon
