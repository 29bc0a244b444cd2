"""`queue_only`: decides what on-demand cards keep off offer, which is all that has no label.

Work from before the key was set keeps its ids on offer, since Nomad would otherwise restart it at
its job's next update. Each is closed as it comes free. A *key* is the UUID of a device that is not
shared, or the id of one share, as in `OnDemand.withdrawn`.
"""

from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation, uuid_in
from nomad_gpu.core.on_demand.messages import Kept, NodeReport
from nomad_gpu.core.on_demand.ownership import may_be_named
from nomad_gpu.core.records import Observed
from nomad_gpu.core.sharing.modes import ShareMode, has_label, is_ignored, offered_mode

_ABOVE_EVERY_PRIORITY = 1 << 16


def with_queue_only(
    observed: Observed, config: Config, allocations: Sequence[Allocation], all_visible: bool
) -> Observed:
    """Notes which keys are closed, and which stay on offer for the work that has them."""
    if not config.queue_only:
        return replace(observed, closed=frozenset(), left_open=None)
    keys = _without_label(observed, config)
    grants = [grant for each in allocations if each.stoppable for grant in each.grants]
    held = {grant.id for grant in grants} | {grant.uuid for grant in grants}
    if not all_visible and observed.left_open is None:
        # Until Nomad has first shown every holder, any device that a task was given may have one.
        unused = (key for key in keys - held if uuid_in(key) not in observed.names)
        return replace(observed, closed=frozenset(unused))
    if not all_visible:
        held |= observed.left_open or frozenset()
    return replace(observed, closed=keys - held, left_open=keys & held)


def _without_label(observed: Observed, config: Config) -> frozenset[str]:
    """The keys of all that is on demand, and was not made for a labelled request."""
    on_demand, keys = observed.on_demand, set()
    for device in observed.devices:
        if is_ignored(device, config) or not may_be_named(device, on_demand.gpus, config):
            continue
        mode = offered_mode(device, config, on_demand.shared)
        for device_id in mode.ids(device, on_demand.naming_of(device.uuid)):
            if not has_label(device_id):
                keys.add(device.uuid if mode == ShareMode() else device_id)
    return frozenset(keys)


def withdrawn_ahead(observed: Observed, report: NodeReport) -> set[str]:
    """The keys to withdraw before any order comes, so that a change need not wait for that."""
    changing = {each.uuid for card in report.cards if not card.obstacle for each in card.devices}
    return {key for key in _closed_or_left_open(observed) if uuid_in(key) in changing}


def _closed_or_left_open(observed: Observed) -> frozenset[str]:
    return observed.closed | (observed.left_open or frozenset())


def rooms_to_close(observed: Observed, report: NodeReport) -> list[Kept]:
    """The devices that have no label, from which newcomers without one are to be turned away.

    Nomad hands a freed device on at once, so a backlog could otherwise keep it for ever. A closed
    device counts too, because Nomad goes on placing work there until its servers have heard.
    """
    uuids = {uuid_in(key) for key in _closed_or_left_open(observed)}
    return [
        Kept("jobs that have a label", _ABOVE_EVERY_PRIORITY, 0, (device.uuid,), for_labels=True)
        for card in report.cards
        for device in card.devices
        if device.uuid in uuids and not (card.obstacle or device.naming.has_label)
    ]
