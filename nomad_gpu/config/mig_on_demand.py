"""The `mig_on_demand` block of the plugin's config."""

import re
from dataclasses import dataclass

from nomad_gpu.config.schema import patterns_such_as, setting

# A GPU instance's profile. One with a compute prefix, such as 1c.3g.20gb, is never made on demand.
_NAME = re.compile(r"\d{1,2}g\.\d{1,4}gb([+-][a-z.,]{1,30})?", re.ASCII)


def _profile(raw: object) -> str:
    if not _NAME.fullmatch(name := str(raw).strip().lower()):
        raise ValueError
    return name


_MATCH = patterns_such_as('["NVIDIA H100*", "3"]')
_PROFILES = patterns_such_as('["1g.10gb", "3g.40gb"]', _profile)


@dataclass(frozen=True)
class MigOnDemand:
    """One `mig_on_demand` block: which GPUs follow the queue, and what may be made on them."""

    match: tuple[str, ...] = setting(_MATCH, ("*",))
    profiles: tuple[str, ...] = setting(_PROFILES, ())  # none: every one that has no suffix
