"""One node's room: how much of its GPUs is used and free, and the largest request that fits."""

from collections import Counter
from dataclasses import dataclass

from nomad_gpu.cluster.node import Host, Pool
from nomad_gpu.core.sharing.modes import MEMORY

# What capacity is counted in. These are keys in JSON output.
GPUS, INSTANCES, REPLICAS, MEMORY_MIB = UNITS = ("gpus", "instances", "replicas", "memory_mib")


@dataclass(frozen=True)
class LargestFit:
    """A `device` block that could be met now."""

    pool: Pool
    count: int
    memory_mib: int  # of all that it would get


def unit_of(pool: Pool) -> str:
    if not pool.is_shared:
        return INSTANCES if pool.profile else GPUS
    return MEMORY_MIB if pool.type == MEMORY else REPLICAS


def used_and_free(host: Host) -> tuple[Counter[str], Counter[str]]:
    """By unit. What is out of service and not held is neither."""
    used: Counter[str] = Counter()
    free: Counter[str] = Counter()
    for pool in host.pools:
        unit, worth = unit_of(pool), pool.unit_mib or 1
        used[unit] += worth * sum(slot.holder is not None for slot in pool.slots)
        free[unit] += worth * _free_ids(host, pool)
    return used, free


def largest_fit(host: Host) -> LargestFit | None:
    """The one with the most memory. MIG instances count singly, since CUDA uses only one."""
    fits = []
    for pool in host.pools:
        if free := _free_ids(host, pool):
            count = 1 if pool.profile and not pool.unit_mib else free
            fits.append(LargestFit(pool, count, count * pool.worth_mib))
    return max(fits, key=lambda fit: fit.memory_mib, default=None)


def _free_ids(host: Host, pool: Pool) -> int:
    return 0 if host.closed else sum(slot.is_free for slot in pool.slots)
