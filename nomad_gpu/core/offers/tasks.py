"""The task that devices are reserved for, and how its task driver lets it reach them."""

from collections.abc import Sequence
from dataclasses import dataclass

# Their tasks get their GPUs from NVIDIA's runtime, or through CDI.
CONTAINER_DRIVERS = ("docker", "podman")
# Their tasks can open only the /dev nodes that they are given.
CHROOT_DRIVERS = ("exec", "java")
# Their tasks can open every GPU, so a variable has to point CUDA at their own.
UNCONFINED_DRIVERS = ("raw_exec", "exec2")


def is_confined(driver: str) -> bool:
    """Whether its tasks are known to reach only their own GPUs, and no container engine."""
    return driver in CONTAINER_DRIVERS or driver in CHROOT_DRIVERS


@dataclass(frozen=True)
class DeviceTask:
    """A task that has devices. One that could not be looked up has no driver."""

    blocks: Sequence[Sequence[str]]  # the ids of each of its device blocks
    driver: str = ""
    mounts_volumes: bool = False
    allocation: str = ""  # the id
    may_be_booked_twice: bool = False  # another allocation got one of the ids at about that time

    @property
    def ids(self) -> list[str]:
        return [device_id for block in self.blocks for device_id in block]
