"""The grammar of MIG profile names, such as `3g.20gb`, `1c.3g.20gb` and `1g.5gb+me`.

`3g` is a GPU instance of three slices, `1c` a compute instance of one slice inside it, and `+me` a
suffix that says which media engines it has.
"""

import re

PROFILE = re.compile(
    r"(?:(?P<compute>[1-9])c\.)?"
    r"(?P<plain>(?P<slices>\d{1,2})g\.\d{1,4}gb)"
    r"(?P<suffix>[+-][a-z.,]{1,30})?",
    re.ASCII,
)


def is_profile(text: str) -> bool:
    return bool(PROFILE.fullmatch(text))


def slices_of(instance_profile: str) -> int:
    return int(instance_profile.partition("g")[0])


def device_profile(instance_profile: str, compute_slices: int) -> str:
    """The profile of a compute instance of that size in a GPU instance."""
    if compute_slices == slices_of(instance_profile):
        return instance_profile
    return f"{compute_slices}c.{instance_profile}"


def split_profile(profile: str) -> tuple[int, str]:
    """A device's compute slices, and the profile of its GPU instance."""
    compute, _, instance = profile.rpartition("c.")
    return int(compute or slices_of(instance)), instance


def without_suffix(profile: str) -> str:
    match = PROFILE.fullmatch(profile)
    if match and match["suffix"]:
        return profile.removesuffix(match["suffix"])
    return profile
