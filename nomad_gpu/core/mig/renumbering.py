"""Works out which MIG instances a new layout may renumber, and whose tasks that would mislead.

In `device=0:1`, the 1 counts a card's MIG devices in the order of their GPU instances' ids, and
then of their own. Each size of GPU instance has a range of ids, and a larger size has a lower
range. Which id a new instance gets within its range is not certain, so every free one is allowed
for.
"""

from collections.abc import Collection, Mapping, Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation, Grant, uuid_in
from nomad_gpu.core.records import LastReservation
from nomad_gpu.model import Gpu, Layout, MigDevice, Partition, Profile


def renumbered(
    gpu: Gpu, profiles: Sequence[Profile], target: Layout, kept: Collection[str]
) -> frozenset[str]:
    """The UUIDs of those kept instances whose index may be another on the way to the target."""
    staying = [mig for mig in gpu.mig_devices if mig.uuid in kept]
    units = max((profile.size for profile in profiles), default=1)
    present = {(part.start, part.profile_id): part.id for part in gpu.partitions}
    ids = {part: present.get((part.start, part.profile_id)) for part in target or ()}
    taken = {each for each in ids.values() if each is not None}

    def possible_ids(part: Partition) -> set[int]:
        if (known := ids[part]) is not None:
            return {known}
        count = units // part.size
        return set(range(count - 1, 2 * count - 1)) - taken

    def keeps_index(mig: MigDevice) -> bool:
        if any(each.slot < mig.slot and each.uuid not in kept for each in gpu.mig_devices):
            return False  # removals come first, and the change may fail or be killed after them
        own = mig.gpu_instance_id or 0
        siblings = [each for each in staying if each.gpu_instance_id == own]
        index = among_siblings = len([each for each in siblings if each.slot < mig.slot])
        for part in ids:
            if ids[part] == own:
                # A new compute instance takes the lowest free id, which may be below this one's.
                if len(part.compute) > len(siblings) and mig.compute_instance_id != among_siblings:
                    return False
                continue
            is_earlier = {each < own for each in possible_ids(part)}
            if len(is_earlier) != 1:
                return False
            if True in is_earlier:
                index += len(part.compute)
        return index == mig.slot

    return frozenset(mig.uuid for mig in staying if not keeps_index(mig))


def given_by_index(uuids: Collection[str], reservations: Mapping[str, LastReservation]) -> set[str]:
    """The UUIDs, among `uuids`, of the devices that their latest tasks may know by index."""
    return {
        uuid_in(device_id)
        for device_id, reserved in reservations.items()
        if uuid_in(device_id) in uuids and (reserved.selector or not reserved.ignores_docker_index)
    }


def held_by_index(
    uuids: Collection[str],
    allocations: Sequence[Allocation],
    reservations: Mapping[str, LastReservation],
    config: Config,
) -> set[str]:
    """The UUIDs, among `uuids`, of the devices that an allocation has and may know by index."""

    def may_know_index(allocation: Allocation, grants: Sequence[Grant]) -> bool:
        can_use_string = any(grant.id not in allocation.confined_ids for grant in grants)
        records = [reservations[grant.id] for grant in grants if grant.id in reservations]
        if not records:
            return can_use_string or config.hands_out_indexes
        return any(r.selector or (can_use_string and not r.ignores_docker_index) for r in records)

    return {
        uuid
        for allocation in allocations
        for uuid, grants in allocation.grants_by_device.items()
        if uuid in uuids and may_know_index(allocation, grants)
    }
