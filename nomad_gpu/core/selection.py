"""Finds the GPUs that a command's arguments name."""

from collections.abc import Sequence

from nomad_gpu.core.records import Observed
from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Gpu

ALL = "all"


def words_of(arguments: Sequence[str]) -> list[str]:
    return [word.strip().lower() for each in arguments for word in each.split(",") if word.strip()]


def select_known(observed: Observed, arguments: Sequence[str]) -> list[Gpu]:
    """The GPUs that the arguments name, among all known ones, even those no longer listed.

    An index or address means such a GPU only if no listed one has it now.
    """
    chosen = set()
    for word in words_of(arguments) or [""]:
        names_a_listed_gpu = word != ALL and any(word in _names(gpu) for gpu in observed.listed)
        candidates = observed.listed if names_a_listed_gpu else observed.gpus
        chosen |= {gpu.uuid for gpu in _matching(candidates, word)}
    return [gpu for gpu in observed.gpus if gpu.uuid in chosen]


def select(gpus: Sequence[Gpu], arguments: Sequence[str]) -> list[Gpu]:
    """The GPUs named by index, UUID, PCI bus id or `all`, in index order.

    Arguments may be joined by commas.
    """
    chosen = {gpu.uuid for word in words_of(arguments) or [""] for gpu in _matching(gpus, word)}
    return [gpu for gpu in gpus if gpu.uuid in chosen]


def _names(gpu: Gpu) -> list[str]:
    """Every word that names the GPU, in lower case."""
    uuid = gpu.uuid.lower()
    names = [ALL, str(gpu.index), uuid, uuid[len("gpu-") :]]
    if gpu.pci_bus_id:
        address = gpu.pci_bus_id.lower()
        names += [address, address[4:]]  # the kernel writes four of NVML's eight digits of domain
    return names


def _matching(gpus: Sequence[Gpu], word: str) -> Sequence[Gpu]:
    found = [gpu for gpu in gpus if word in _names(gpu)]
    if len(found) > 1 and word != ALL:
        raise RefusedError(f"{word} has meant two GPUs", fix="give the UUID")
    if found:
        return found
    for gpu in gpus:
        if any(word in (device.uuid.lower(), device.selector) for device in gpu.devices):
            raise RefusedError(
                f"{word} is a MIG instance", fix=f"name its GPU, which is {gpu.index}"
            )
    indexes = ", ".join(str(gpu.index) for gpu in gpus) or "none here"
    raise RefusedError(
        f'there is no GPU "{word[:60]}"', fix=f'give an index ({indexes}), a UUID or "all"'
    )
