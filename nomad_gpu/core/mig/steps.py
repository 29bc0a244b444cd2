"""The driver calls that lead from a GPU's present layout to another."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nomad_gpu.core.mig.layout import kept_devices, missing_compute, starts_beside
from nomad_gpu.core.mig.profiles import device_profile, slices_of
from nomad_gpu.model import Gpu, Layout, MigDevice, Partition


@dataclass(frozen=True)
class SetMode:
    """The step that turns MIG on or off."""

    enabled: bool

    def __str__(self) -> str:
        return f"turning MIG {'on' if self.enabled else 'off'}"


@dataclass(frozen=True)
class AddInstance:
    """The step that creates a GPU instance, with nothing in it yet."""

    partition: Partition

    def __str__(self) -> str:
        return f"creating {self.partition.profile} at slice {self.partition.start}"


@dataclass(frozen=True)
class RemoveInstance:
    """The step that destroys an empty GPU instance."""

    partition: Partition

    def __str__(self) -> str:
        return f"removing {self.partition.profile} at slice {self.partition.start}"


@dataclass(frozen=True)
class AddCompute:
    """The step that creates a compute instance in a GPU instance."""

    partition: Partition
    slices: int
    start: int | None = None  # its first slot in the GPU instance. None leaves that to the driver

    def __str__(self) -> str:
        name = device_profile(self.partition.profile, self.slices)
        return f"creating the compute instance of {name} at slice {self.partition.start}"


@dataclass(frozen=True)
class RemoveCompute:
    """The step that destroys a compute instance."""

    partition: Partition
    compute_id: int | None

    def __str__(self) -> str:
        part = self.partition
        return f"removing a compute instance of {part.profile} at slice {part.start}"


Step = SetMode | AddInstance | RemoveInstance | AddCompute | RemoveCompute


def steps_towards(gpu: Gpu, layout: Layout, prefer: Collection[str] = ()) -> list[Step]:
    kept = kept_devices(gpu, layout, prefer)
    wanted = {(part.start, part.profile_id) for part in layout or ()}
    staying: dict[int, list[MigDevice]] = {}
    steps: list[Step] = []
    for part in gpu.partitions:
        inside = [mig for mig in gpu.mig_devices if mig.gpu_instance_id == part.id]
        steps += [RemoveCompute(part, m.compute_instance_id) for m in inside if m.uuid not in kept]
        if (part.start, part.profile_id) in wanted:
            staying[part.start] = [m for m in inside if m.uuid in kept]
        else:
            steps.append(RemoveInstance(part))
    if gpu.mig_pending or gpu.mig_enabled != (layout is not None):
        steps.append(SetMode(layout is not None))
    for part in layout or ():
        if part.start not in staying:
            steps.append(AddInstance(part))
        steps += _additions(part, staying.get(part.start, []))
    return steps


def _additions(part: Partition, kept: Sequence[MigDevice]) -> list[AddCompute]:
    """The steps that complete a GPU instance.

    They go in the order of the slots, which also suits a driver that chooses the places itself.
    """
    missing, starts = missing_compute(kept, part), starts_beside(kept, part)
    if starts is None or missing == [slices_of(part.profile)]:
        return [AddCompute(part, slices) for slices in missing]
    return [
        AddCompute(part, slices, at) for at, slices in sorted(zip(starts, missing, strict=True))
    ]
