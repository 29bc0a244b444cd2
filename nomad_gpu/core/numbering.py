"""Works out the host's own GPU indexes from a session that cannot see every GPU.

The driver numbers the GPUs that a process can open, from 0, in the order of their PCI addresses.
Docker and nvidia-smi can open them all, so the hidden ones have to be counted back in.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nomad_gpu.model import Failure, Gpu

Address = tuple[int, int, int]  # PCI domain, bus and device

_ADDRESS = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})", re.IGNORECASE)


def pci_address(text: str | None) -> Address | None:
    """Reads a PCI address as NVML (`00000000:3B:00.0`) or the kernel (`0000:3b:00`) writes it."""
    match = _ADDRESS.match(text or "")
    return (int(match[1], 16), int(match[2], 16), int(match[3], 16)) if match else None


def pci_name(text: str) -> str:
    """A PCI address as the kernel and lspci write it, such as `0000:3b:00.0`."""
    address = pci_address(text)
    return "{:04x}:{:02x}:{:02x}.0".format(*address) if address else text


def host_indexes(
    visible: Sequence[Address | None], hidden: Sequence[Gpu]
) -> tuple[list[int], dict[str, int]]:
    """The index of each visible GPU, in the session's order, and of each hidden one by UUID."""
    row: list[tuple[Address | None, str | None]] = [(address, None) for address in visible]
    for gpu in sorted(hidden, key=lambda gpu: gpu.index):
        address = pci_address(gpu.pci_bus_id)
        row.insert(_place([other for other, _ in row], address, gpu.index), (address, gpu.uuid))
    return (
        [index for index, (_, uuid) in enumerate(row) if uuid is None],
        {uuid: index for index, (_, uuid) in enumerate(row) if uuid is not None},
    )


def _place(row: Sequence[Address | None], address: Address | None, last_index: int) -> int:
    """Where a GPU belongs in a row. Its last index settles what the addresses leave open."""
    earliest, latest = 0, len(row)
    if address:
        earlier = [at for at, other in enumerate(row) if other and other < address]
        later = [at for at, other in enumerate(row) if other and other > address]
        earliest, latest = max(earlier, default=-1) + 1, min(later, default=len(row))
    if earliest > latest:  # this driver does not go by address
        earliest, latest = 0, len(row)
    return max(earliest, min(last_index, latest))


def name_failures(
    failures: Sequence[Failure], found: Mapping[str, int], known: Sequence[Gpu]
) -> tuple[Failure, ...]:
    """Gives a failure that has no UUID that of the GPU which last had its index.

    `found` has the present index of each GPU that did identify itself. If any of those has moved,
    an index proves nothing, and the failures stay nameless.
    """
    if any(found.get(gpu.uuid, gpu.index) != gpu.index for gpu in known):
        return tuple(failures)
    absent = {gpu.index: gpu for gpu in known if gpu.uuid not in found}
    return tuple(
        replace(failure, uuid=absent[failure.index].uuid)
        if failure.uuid is None and failure.index in absent
        else failure
        for failure in failures
    )
