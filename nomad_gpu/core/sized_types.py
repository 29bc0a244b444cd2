"""The device types that are made to order. Nothing else reads or writes one.

    20GB           at least that much of one GPU: an instance, a share or a card
    20GB@sweep     the same, for the jobs that use that label
    gpu@train      a whole GPU, likewise

Nomad matches a type exactly and by case, so a device is offered under the very text that a job has
asked for. That text is a user's, and goes into ids, so its length and characters are limited.
"""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from nomad_gpu.text import parse_mebibytes

WHOLE_GPU = "gpu"
LONGEST_LABEL = 40
LABEL_RULE = f"1 to {LONGEST_LABEL} letters, digits, dots, dashes and underscores"

_LABEL = re.compile(rf"[\w.-]{{1,{LONGEST_LABEL}}}")


@dataclass(frozen=True)
class SizedType:
    """A device type with a size, a label or both. `str` gives it as a job writes it."""

    size: str  # as it was written, or WHOLE_GPU
    label: str = ""

    @cached_property
    def mib(self) -> int:
        """The least memory that its device has, or 0 for a whole GPU of any size."""
        return 0 if self.size == WHOLE_GPU else parse_mebibytes(self.size)

    def __str__(self) -> str:
        return f"{self.size}@{self.label}" if self.label else self.size


@lru_cache(maxsize=4096)
def sized_type(text: str) -> SizedType | None:
    """What a device type asks for. None if it has neither a size nor a label, or is misspelt."""
    size, has_label, label = text.partition("@")
    if has_label and not is_label(label):
        return None
    if is_size(size) or (size == WHOLE_GPU and has_label):
        return SizedType(size, label)
    return None


def is_label(text: str) -> bool:
    return _LABEL.fullmatch(text) is not None


def as_label(name: str) -> str:
    """A label that is as like a name as it can be."""
    return re.sub(r"[^\w.-]+", "-", name)[:LONGEST_LABEL] or "label"


def is_size(text: str) -> bool:
    """Whether it is a size as the config takes them, of at least 1 MiB and with no padding."""
    try:
        return text.isascii() and text == text.strip() and parse_mebibytes(text) > 0
    except ValueError:
        return False
