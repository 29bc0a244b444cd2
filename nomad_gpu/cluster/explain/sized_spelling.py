"""Recognises a misspelt size or label in a device's name, and guesses the block that was meant."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain.finding import Finding, quoted, use
from nomad_gpu.cluster.explain.names import meant_by, one_of
from nomad_gpu.cluster.explain.other_types import least_mib
from nomad_gpu.cluster.job import Constraint, DeviceRequest, device_name
from nomad_gpu.cluster.scheduling.constraints import MIG_PROFILE, MODEL
from nomad_gpu.core.mig.profiles import is_profile
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.sharing.modes import MEMORY
from nomad_gpu.core.sized_types import (
    LABEL_RULE,
    LONGEST_LABEL,
    WHOLE_GPU,
    SizedType,
    is_label,
    is_size,
)
from nomad_gpu.text import size

_USUAL_UNIT_MIB = 1024
_FORMS = f'Write a size, as in "{VENDOR}/20GB" or "{VENDOR}/20GB@team", or "{VENDOR}/gpu@team"'
_AMOUNT = re.compile(
    r"(?P<number>-?[0-9]{1,20}(?:[.,][0-9]{1,9})?)[ _-]{0,3}"
    r"(?:(?P<prefix>[kmgt])(?P<binary>i(?!g))?(?:bs?|igs?|[a-z]{0,3}bytes?)?)?",
    re.IGNORECASE | re.ASCII,
)
_LONGEST_GUESSED = 200  # characters


def is_meant_as_sized(request: DeviceRequest) -> bool:
    """Whether a block's name has a size or a label, however it is written."""
    _, kind, name = request.parts
    return "@" in request.name or bool(request.sized or _amount_in(kind) or _amount_in(name))


def misspelling(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Finding | None:
    """The finding on such a name if it is misspelt, with the right block if that can be guessed."""
    vendor, kind, name = request.parts
    if request.sized and vendor in ("", VENDOR):
        return None
    mistakes = [] if vendor in ("", VENDOR) else [f'the vendor is "{VENDOR}"']
    if "@" not in kind and not _amount_in(kind):
        mistakes.append("a size or a label comes straight after the vendor")
        name, at, label = name.partition("@")
        kind, name = (name + at + label, "") if _amount_in(name) else (kind + at + label, name)
    written, has_label, label = kind.partition("@")
    mistake, meant = _size_meant(written, request, groups)
    mistakes.append(mistake)
    if has_label and not is_label(label):
        mistakes.append(f"a label has {LABEL_RULE}")
        words = re.findall(r"[\w.-]+", label[:_LONGEST_GUESSED])
        label = "-".join(words)[:LONGEST_LABEL]
    said = ", and ".join(filter(None, mistakes))
    problem = f"The name {quoted(request.name)} is misspelt: {said}."
    if meant is None:
        return Finding(problem, _FORMS)
    whole_name = device_name(SizedType(meant.name, label), name)
    better = replace(meant, name=whole_name)
    return Finding(problem, use(better, request), request=better)


def _amount_in(text: str) -> re.Match[str] | None:
    """A text as a number and a unit, unless it is more like a model, such as 4090 or 3090ti."""
    found = _AMOUNT.fullmatch(text.strip())
    if found and re.fullmatch(r"[0-9]{3,4} ?ti|[0-9]{4}", found[0], re.IGNORECASE):
        return None
    return found


def _size_meant(
    written: str, request: DeviceRequest, groups: Sequence[DeviceGroup]
) -> tuple[str, DeviceRequest | None]:
    """The mistake in what stands before the label, and the block with only the size as its name."""

    def named(text: str, *rules: Constraint) -> DeviceRequest:
        return replace(request, name=text, constraints=(*request.constraints, *rules))

    if is_size(written) or written == WHOLE_GPU:
        return "", named(written)
    if amount := _amount_in(written):
        text = _size_of(amount)
        if is_size(text):
            return "a size ends in MB, MiB, GB or GiB", named(text)
        return "a size is from 1MiB, has at most 9 digits, and ends in MB, MiB, GB or GiB", None
    mistake, word = f'a label follows a size or "{WHOLE_GPU}"', written.strip().lower()
    if word in ("", WHOLE_GPU, "gpus"):
        return mistake, named(WHOLE_GPU)
    if word == MEMORY and request.count > 0:
        unit = smallest_unit_mib(groups)
        return mistake, replace(named(size(request.count * unit)), count=1)
    if len(word) > _LONGEST_GUESSED:
        return mistake, None
    if is_profile(word) and (gigabytes := re.search(r"\.([1-9][0-9]{0,3})gb", word)):
        return mistake, named(f"{gigabytes[1]}GB", Constraint(MIG_PROFILE, "=", word))
    if models := meant_by(word, {group.model for group in groups}):
        return mistake, named(WHOLE_GPU, one_of(MODEL, models))
    return mistake, named(size(mib)) if (mib := least_mib(request)) else None


def _size_of(amount: re.Match[str]) -> str:
    """An amount in the nearest unit that a size can have. A bare number is taken as GB."""
    number, prefix = amount["number"].replace(",", "."), (amount["prefix"] or "").upper()
    binary = "i" if amount["binary"] else ""
    if prefix in ("K", "T"):
        step = 1024 if binary else 1000
        scaled = float(number) * step if prefix == "T" else float(number) / step
        return f"{round(scaled)}{'G' if prefix == 'T' else 'M'}{binary}B"
    return f"{number}{prefix or ('G' if float(number) < 1000 else 'Mi')}{binary}B"


def smallest_unit_mib(groups: Iterable[DeviceGroup]) -> int:
    """The smallest memory unit of those groups, or the usual one if they have none."""
    return min((group.unit_mib for group in groups if group.unit_mib), default=_USUAL_UNIT_MIB)
