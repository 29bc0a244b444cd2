"""Reads a GPU's NVLinks and its NUMA node. Every query is optional.

Only the GPU itself is asked. A query about a pair would need the neighbour open, and could hang
with it.
"""

import pynvml

from nomad_gpu.model import SWITCH, UNTOLD
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.child.calls import ABSENT, Handle, Queries, optional
from nomad_gpu.nvidia.child.vitals import number_in, read_fields
from nomad_gpu.text import printable

_LINK_COUNT, _SWITCH_LINKS, _LINK_STATE = 91, 147, 165  # the ids of fields
USUAL_LINKS, _MOST_LINKS = 18, 36
_TYPE_SWITCH = 2
_NO_SUCH_LINK = (*ABSENT, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_MASK_WORDS, _WORD_BITS = 16, 64  # Linux has at most 1,024 NUMA nodes


def read_links(handle: Handle) -> tuple[str, ...] | None:
    """The far end of each link that is up or asleep. None if the driver fails to say."""
    card = Queries(handle)
    if not (live := live_links(card)):
        return None if live is None else ()
    if read_fields(card, _SWITCH_LINKS).get(_SWITCH_LINKS, 0) >= len(live):
        return (SWITCH,) * len(live)
    return tuple(_far_end(card, link) for link in live)


def live_links(card: Queries) -> list[int] | None:
    """The links that are up or asleep. Only the field shows sleep, and older drivers lack it."""
    present = read_fields(card, _LINK_COUNT).get(_LINK_COUNT)
    if present == 0:
        return []
    # A card with only some of its chip's links may number them with gaps.
    count = min(max(present or 0, USUAL_LINKS), _MOST_LINKS)
    asked = tuple((_LINK_STATE, link) for link in range(count))
    fields = card.get("FieldValues", asked)
    states = {at: number_in(each) for at, each in enumerate(fields or ()) if not each.nvmlReturn}
    if not any(states.values()):
        for link in range(count):
            states[link] = card.get("NvLinkState", link)
            if card.error is not None and card.error not in _NO_SUCH_LINK:
                return None
    return [link for link, state in states.items() if state]


def _far_end(card: Queries, link: int) -> str:
    if card.get("NvLinkRemoteDeviceType", link) == _TYPE_SWITCH:
        return SWITCH
    far = optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, card.handle, link)
    return printable(far.busId) if far else UNTOLD


def read_numa_node(handle: Handle, bus_id: str | None) -> int | None:
    """The nearest NUMA node. The kernel's word comes before the driver's.

    The driver is asked either way, since a report keeps its answers and nothing of /sys.
    """
    scope = pynvml.NVML_AFFINITY_SCOPE_NODE
    words = optional(pynvml.nvmlDeviceGetMemoryAffinity, handle, _MASK_WORDS, scope) or ()
    mask = sum(word << (_WORD_BITS * at) for at, word in enumerate(words))
    if (node := driver_files.numa_node(bus_id)) is not None:
        return node
    return mask.bit_length() - 1 if mask.bit_count() == 1 else None
