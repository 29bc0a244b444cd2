"""Which GPUs an operator means."""

from collections.abc import Sequence

from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Gpu

ALL = "all"


def words_of(arguments: Sequence[str]) -> list[str]:
    return [word.strip().lower() for each in arguments for word in each.split(",") if word.strip()]


def select(gpus: Sequence[Gpu], arguments: Sequence[str]) -> list[Gpu]:
    """By index, UUID or `all`, in index order. Arguments may be joined by commas."""
    chosen = {gpu.uuid for word in words_of(arguments) or [""] for gpu in _matching(gpus, word)}
    return [gpu for gpu in gpus if gpu.uuid in chosen]


def _matching(gpus: Sequence[Gpu], word: str) -> Sequence[Gpu]:
    found = [g for g in gpus if word in (ALL, str(g.index), g.uuid.lower(), g.uuid.lower()[4:])]
    if len(found) > 1 and word != ALL:
        raise RefusedError(f"index {word} has meant two GPUs since the boot; give the UUID")
    if found:
        return found
    for gpu in gpus:
        if any(word in (device.uuid.lower(), device.selector) for device in gpu.devices):
            raise RefusedError(f"{word} is a MIG instance; name its GPU, which is {gpu.index}")
    indexes = ", ".join(str(gpu.index) for gpu in gpus) or "none here"
    raise RefusedError(f'there is no GPU "{word[:60]}"; give an index ({indexes}), a UUID or "all"')
