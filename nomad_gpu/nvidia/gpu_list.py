"""Finds where each GPU is now without opening any: from the kernel's list, or our records."""

import re
import threading
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, replace

from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.numbering import pci_address
from nomad_gpu.model import Epoch, Gpu
from nomad_gpu.nvidia.driver_files import GPU_LIST, pci_folder
from nomad_gpu.paths import on_host
from nomad_gpu.waiting import in_a_thread

_DEADLINE = 2.0
_NO_ANSWER = b"\xff" * 12
_UUID = re.compile(r"^GPU UUID:\s*(GPU-[0-9a-f-]+)$", re.MULTILINE)
_MINOR = re.compile(r"^Device Minor:\s*(\d+)$", re.MULTILINE)
_EXCLUDED = re.compile(r"^(?:GPU Excluded|Blacklisted):\s*Yes$", re.MULTILINE)

_reading = threading.Lock()


@dataclass(frozen=True)
class ListedGpu:
    """One GPU in the kernel's list."""

    bus_id: str
    minor: int
    uuid: str | None  # the kernel knows it only once the GPU has been opened
    is_excluded: bool = False  # by the module's NVreg_ExcludedGpus


def read_list() -> list[ListedGpu] | None:
    """The kernel's list of GPUs, or None if it cannot be read.

    A hung driver can block the read, so a thread does it.
    """
    if _reading.acquire(timeout=_DEADLINE):
        entries = in_a_thread(_entries)
        entries.add_done_callback(lambda _: _reading.release())
        with suppress(OSError, futures.TimeoutError):
            return entries.result(_DEADLINE)
    return None


def _entries() -> list[ListedGpu]:
    entries = []
    for folder in sorted(on_host(GPU_LIST).iterdir()):
        text = (folder / "information").read_text(errors="replace")
        if minor := _MINOR.search(text):
            uuid = match[1] if (match := _UUID.search(text)) else None
            is_excluded = bool(_EXCLUDED.search(text))
            entries.append(ListedGpu(folder.name, int(minor[1]), uuid, is_excluded))
    return entries


def by_uuid(entries: Sequence[ListedGpu] | None) -> dict[str | None, ListedGpu]:
    """The entries by UUID. Of two that have the same one, the first is the one that is offered."""
    return {entry.uuid: entry for entry in reversed(entries or ())}


def locate(
    cards: Sequence[KnownGpu], entries: Sequence[ListedGpu] | None, epoch: Epoch
) -> dict[str, Gpu]:
    """The GPUs that are there, with their present minor numbers and addresses, by UUID.

    A minor number is trusted only within its own epoch, and an address within its own boot.
    """
    named = by_uuid(entries)
    nameless = {pci_address(entry.bus_id): entry for entry in entries or () if entry.uuid is None}
    located = {}
    for card in cards:
        gpu, entry = card.gpu, named.get(card.gpu.uuid)
        if entry is None and card.last_epoch.boot == epoch.boot:
            entry = nameless.get(pci_address(gpu.pci_bus_id))
        if is_dead(card):
            continue
        if entry and not is_off_the_bus(entry.bus_id):
            located[gpu.uuid] = replace(gpu, minor=entry.minor, pci_bus_id=entry.bus_id)
        elif entries is None and card.last_epoch == epoch and not card.unlisted:
            located[gpu.uuid] = gpu
    return located


def is_dead(card: KnownGpu) -> bool:
    """Whether a session has missed it. The kernel goes on listing a GPU that cannot be opened."""
    return card.unlisted and card.silent


def is_off_the_bus(bus_id: str | None) -> bool:
    """Whether a GPU no longer answers on PCI, where its header then reads as all ones."""
    if folder := pci_folder(bus_id):
        with suppress(OSError), (folder / "config").open("rb", buffering=0) as header:
            return header.read(len(_NO_ANSWER)) == _NO_ANSWER
    return False
