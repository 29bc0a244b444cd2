"""The `version` and `semver` operators, which differ in how they treat a suffix such as `-rc1`."""

import re
from itertools import zip_longest
from typing import NamedTuple

_WORDS = r"[0-9A-Za-z~-]+(?:\.[0-9A-Za-z~-]+)*"
_VERSION = rf"v?([0-9]{{1,18}}(?:\.[0-9]{{1,18}})*)(?:(?:-|(?![0-9]))({_WORDS}))?(?:\+{_WORDS})?"
# For each operator, the results of `_order` that meet it.
_ORDERS = {"=": [0], "!=": [-1, 1], "<": [-1], "<=": [-1, 0], ">": [1], ">=": [0, 1], "~>": [0, 1]}


class _Version(NamedTuple):
    """A version's numbers, of which there are at least three, and its pre-release suffix."""

    numbers: list[int]
    suffix: str

    @classmethod
    def of(cls, numbers: str, suffix: str | None) -> "_Version":
        given = [int(each) for each in numbers.split(".")]
        return cls(given + [0] * (3 - len(given)), suffix or "")


def version_meets(version: str, rule: str, is_semver: bool) -> bool:
    """Whether a version meets one rule, such as `>= 5.4`. What Nomad cannot parse meets none."""
    left = re.fullmatch(_VERSION, version)
    right = re.fullmatch(rf"(=|!=|>=?|<=?|~>)?\s*{_VERSION}", rule.strip())
    if not left or not right:
        return False
    have, wanted = _Version.of(*left.groups()), _Version.of(right[2], right[3])
    operator = right[1] or "="
    is_ordered = _order(have, wanted) in _ORDERS[operator]
    if is_semver or operator in ("=", "!="):
        return is_ordered and operator != "~>"
    if have.suffix and not (wanted.suffix and have.numbers == wanted.numbers):
        return False  # a pre-release is compared only with another of the same version
    if operator == "~>":
        fixed = right[2].count(".")
        is_alike = bool(have.suffix) == bool(wanted.suffix)
        return is_ordered and is_alike and have.numbers[:fixed] == wanted.numbers[:fixed]
    return is_ordered


def _order(first: _Version, second: _Version) -> int:
    """-1, 0 or 1, as the first is the older, the same or the newer."""
    if first.numbers != second.numbers:
        pairs = zip_longest(first.numbers, second.numbers, fillvalue=0)
        return next((1 if a > b else -1 for a, b in pairs if a != b), 0)
    if not (first.suffix and second.suffix):
        return bool(second.suffix) - bool(first.suffix)
    words = zip_longest(first.suffix.split("."), second.suffix.split("."), fillvalue="")
    return next((1 if _is_later(a, b) else -1 for a, b in words if a != b), 0)


def _is_later(word: str, other: str) -> bool:
    """Whether a word of a suffix comes after another. An empty one is past its suffix's end."""
    is_number, is_other_number = (bool(re.fullmatch("-?[0-9]{1,18}", w)) for w in (word, other))
    if not (word and other):
        return is_number if word else not is_other_number
    if is_number and is_other_number:
        return int(word) > int(other)
    return word > other if is_number == is_other_number else is_other_number
