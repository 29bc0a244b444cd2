"""The MIG profiles of a GPU whose driver does not list them, as R535 does not while MIG is off.

Such a driver still says where a profile can be placed, if it is asked by the profile's id. The ids
are the same on all cards with the same number of slices, and a profile's name follows from its
share of the card's memory. Only the profile's exact memory stays unknown.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from nomad_gpu.model import Profile


class Places(NamedTuple):
    """Where the instances of a profile can start, and how many placement units each takes."""

    starts: tuple[int, ...]
    size: int


# By a profile's id: its slices, and the suffix of its name.
_OF_SEVEN_SLICES = {
    0: (7, ""),
    5: (4, ""),
    9: (3, ""),
    14: (2, ""),
    15: (1, ""),
    19: (1, ""),
    20: (1, "+me"),
}
_OF_FOUR_SLICES = {0: (4, ""), 5: (2, ""), 6: (2, "+me"), 14: (1, ""), 21: (1, "+me")}
IDS = sorted(_OF_SEVEN_SLICES | _OF_FOUR_SLICES)
_WHOLE_CARD, _ONE_OF_SEVEN = 0, 19  # ids

# The least memory that NVIDIA's drivers are known to give an instance. It is by the card's GB, and
# then by the instance's eighths of the card.
_LEAST_MIB = {
    24: {2: 5952, 4: 11968, 8: 24000},  # A30
    40: {1: 4864, 2: 9856, 4: 19968, 8: 40192},  # A100, A800
    80: {1: 9728, 2: 19968, 4: 40192, 8: 80640},  # A100, A800, H100, H800
}
# On other cards: how much of its share an instance has at least, by its eighths. The lowest that
# have been published are 0.91 for the small ones (H200), and 0.97 for the large ones (GH200).
_LEAST_PART = {1: 0.9, 2: 0.9, 4: 0.96, 8: 0.96}


def estimated_profiles(places: Mapping[int, Places], card_mib: int) -> list[Profile]:
    """The profiles whose ids have these places. Nothing if the card is of an unknown kind."""
    if _WHOLE_CARD not in places:
        return []
    kinds = _OF_SEVEN_SLICES if _ONE_OF_SEVEN in places else _OF_FOUR_SLICES
    card_gb = math.ceil(card_mib / 1024)
    profiles = []
    for profile_id, (starts, size) in places.items():
        eighths = size * 8 // places[_WHOLE_CARD].size
        if profile_id not in kinds or eighths not in _LEAST_PART:
            return []
        slices, suffix = kinds[profile_id]
        least_mib = int(card_mib * eighths / 8 * _LEAST_PART[eighths])
        profiles.append(
            Profile(
                f"{slices}g.{gigabytes_in_name(card_mib, eighths)}gb{suffix}",
                profile_id,
                slices,
                most=1 if suffix else len(starts),
                starts=starts,
                size=size,
                memory_mib=_LEAST_MIB.get(card_gb, {}).get(eighths, least_mib),
                memory_is_estimate=True,
            )
        )
    return profiles


def gigabytes_in_name(card_mib: int, eighths: int) -> int:
    """The figure in the name of a profile that has that much of the card, as NVIDIA rounds it."""
    return math.floor(eighths * math.ceil(card_mib / 1024) / 8 + 0.5)
