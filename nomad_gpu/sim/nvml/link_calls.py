"""Simulated NVML: NVLinks and NUMA nodes.

Where the driver's behaviour is not known, this takes the harsher side: a sleeping link shows only
in its field, and does not say where it leads.
"""

from nomad_gpu.model import SWITCH
from nomad_gpu.sim.nvml.abi import Kind, Pointer, Target, fill, pointee, put, symbol
from nomad_gpu.sim.nvml.codes import Code, require

_DOWN, _UP = 0, 1
_TYPE_GPU, _TYPE_SWITCH, _TYPE_UNKNOWN = 0, 2, 255
_SWITCH_BUS = 0xC4
_LINK_COUNT, _SWITCH_LINKS, _LINK_STATE = 91, 147, 165  # the ids of fields
_ERRORS, _BLACKWELL_ERRORS = (161, 162, 163), (208, 211, 213, 214)  # likewise, of one link


def _state_of(target: Target, link: int) -> int:
    """A link is down while either of its GPUs is in MIG mode, or gone."""
    card = target.card
    require(card.links, Code.NOT_SUPPORTED)
    require(link < len(card.links), Code.INVALID_ARGUMENT)
    if link < card.dead_links:
        return _DOWN
    if card.links[link] == SWITCH:
        return _DOWN if card.mig else card.link_state
    ends = [c for c in target.library.node.read().cards if c.uuid in (card.uuid, card.links[link])]
    if len(ends) < 2 or any(end.mig or end.off_the_bus or not end.link_state for end in ends):
        return _DOWN
    return max(end.link_state for end in ends)


def link_field(target: Target, field_id: int, scope: int) -> int | None:
    """The value of a field about links. None if it is another field, or is not supported."""
    links = target.card.links
    if field_id == _LINK_COUNT:
        return len(links)
    if field_id == _SWITCH_LINKS and links:
        return sum(end == SWITCH and _state_of(target, at) == _UP for at, end in enumerate(links))
    if field_id == _LINK_STATE and scope < len(links) and target.library.node.read().branch >= 525:
        return _state_of(target, scope)
    errors = _BLACKWELL_ERRORS if target.card.model.capability >= (10, 0) else _ERRORS
    if field_id in errors and scope < len(links):
        return target.card.errors_per_link if field_id == errors[0] else 0
    return None


@symbol("nvmlDeviceGetNvLinkState", Kind.GPU)
def _state(target: Target, link: int, out: Pointer) -> None:
    put(out, _state_of(target, link) == _UP)


@symbol("nvmlDeviceGetNvLinkRemoteDeviceType", Kind.GPU)
def _remote_type(target: Target, link: int, out: Pointer) -> None:
    if _state_of(target, link) != _UP:
        put(out, _TYPE_UNKNOWN)
    else:
        put(out, _TYPE_SWITCH if target.card.links[link] == SWITCH else _TYPE_GPU)


@symbol("nvmlDeviceGetNvLinkRemotePciInfo_v2", Kind.GPU)
def _remote_address(target: Target, link: int, out: Pointer) -> None:
    require(_state_of(target, link) == _UP, Code.NOT_SUPPORTED)
    machine, end = target.library.node.read(), target.card.links[link]
    bus = _SWITCH_BUS if end == SWITCH else machine.card(end).bus
    fill(out, busId="FFFFFFFF:FF:FF.0" if machine.hides_far_ends else f"00000000:{bus:02X}:00.0")


@symbol("nvmlDeviceGetMemoryAffinity", Kind.GPU)
def _memory_affinity(target: Target, words: int, out: Pointer, scope: int) -> None:
    require(target.card.numa_node >= 0, Code.NOT_SUPPORTED)
    word, bit = divmod(target.card.numa_node, 64)
    pointee(out)[word] = 1 << bit
