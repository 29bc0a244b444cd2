"""The `mig_on_demand` block of the plugin's config."""

import re
from dataclasses import dataclass

from nomad_gpu.config.schema import TEXTS, Value, list_of, setting, text_that
from nomad_gpu.config.share import MATCH

# A GPU instance's profile. One with a compute prefix, such as 1c.3g.20gb, is never made on demand.
_NAME = re.compile(r"\s*\d{1,2}g\.\d{1,4}gb([+-][a-z.,]{1,30})?\s*", re.ASCII | re.IGNORECASE)
_PROFILE = text_that("a profile", _NAME.fullmatch)


def _profiles(raw: object) -> tuple[str, ...]:
    # An empty list, as a template can leave, must not come to mean every profile.
    if not raw:
        raise ValueError
    return tuple(str(name).strip().lower() for name in list_of(_PROFILE.convert)(raw))


_PROFILES = Value(
    TEXTS.hcl_type, 'a list such as ["1g.10gb", "3g.40gb"], or left out for all', _profiles
)


@dataclass(frozen=True)
class MigOnDemand:
    """One `mig_on_demand` block: which GPUs follow the queue, and what may be made on them."""

    match: tuple[str, ...] = setting(MATCH, ("*",))
    profiles: tuple[str, ...] = setting(_PROFILES, ())  # none: every one that has no suffix
