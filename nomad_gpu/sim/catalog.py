"""The GPU models that can be simulated. The plugin itself asks the driver.

The A100-80GB, H100, H200, L40S and T4 follow published nvidia-smi output of real machines, where
it gives the figure. The rest follows NVIDIA's MIG guide, with typical clocks, power limits and BAR1
sizes. Reserved memory varies with the driver.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nomad_gpu.core.mig.profiles import slices_of
from nomad_gpu.sim.nvml.codes import Code


@dataclass(frozen=True)
class CatalogProfile:
    """A GPU instance profile of a model: its size, where it can start, and how many can exist."""

    name: str
    kind: int  # NVML_GPU_INSTANCE_PROFILE_*, which only the profile query takes
    id: int  # what every other call takes
    most: int
    starts: tuple[int, ...]
    size: int
    memory_mib: int
    sms: int

    @property
    def slices(self) -> int:
        return slices_of(self.name)


@dataclass(frozen=True)
class ComputeProfile:
    """A compute instance profile. Its places are the slots of its GPU instance."""

    id: int  # also its NVML_COMPUTE_INSTANCE_PROFILE_*
    slices: int
    sms: int
    starts: tuple[int, ...]
    size: int


# By the kind of the GPU instance profile that has the same SMs: the id, and the slots it takes.
_COMPUTE_SHAPES = {0: (0, 1), 1: (1, 2), 2: (2, 4), 3: (3, 4), 4: (4, 8), 9: (7, 2)}


@dataclass(frozen=True)
class Model:
    """A model of GPU, with the figures that its driver reports."""

    name: str
    memory_mib: int
    reserved_mib: int
    capability: tuple[int, int]
    pci_device: int
    pcie_generation: int
    power_w: int
    clocks_mhz: tuple[int, int]
    bar1_mib: int
    profiles: tuple[CatalogProfile, ...] = ()
    errors: Mapping[str, int] = field(default_factory=dict)  # what this platform cannot answer

    @property
    def units(self) -> int:
        return max(profile.size for profile in self.profiles)

    @property
    def slots(self) -> int:
        return max(profile.most for profile in self.profiles)

    @property
    def has_ecc(self) -> bool:
        return "nvmlDeviceGetMemoryErrorCounter" not in self.errors

    @property
    def is_ampere(self) -> bool:
        """Whether it is an A100 or A30, where a MIG mode needs a reset and survives a reboot."""
        return self.capability == (8, 0)

    def profile(self, name: str) -> CatalogProfile:
        return next(profile for profile in self.profiles if profile.name == name)

    def compute_profiles(self, instance_profile: str) -> dict[int, ComputeProfile]:
        """What a GPU instance can hold, by id. Id 7 is one slice with more SMs than id 0 has."""
        outer, offered = self.profile(instance_profile), dict[int, ComputeProfile]()
        for like in self.profiles:
            if like.kind not in _COMPUTE_SHAPES or like.sms > outer.sms:
                continue
            compute_id, size = _COMPUTE_SHAPES[like.kind]
            is_repeat = any(each.sms == like.sms for each in offered.values())
            if is_repeat or (like.slices, outer.slices) == (3, 4):
                continue
            starts = tuple(range(0, outer.slices - like.slices + 1, size))
            offered[compute_id] = ComputeProfile(compute_id, like.slices, like.sms, starts, size)
        return offered


_Shape = tuple[int, int, int, tuple[int, ...], int]  # kind, id, most, starts, size
_SEVEN_SLICES: list[_Shape] = [
    (0, 19, 7, tuple(range(7)), 1),
    (7, 20, 1, tuple(range(7)), 1),
    (9, 15, 4, (0, 2, 4, 6), 2),
    (1, 14, 3, (0, 2, 4), 2),
    (2, 9, 2, (0, 4), 4),
    (3, 5, 1, (0,), 4),
    (4, 0, 1, (0,), 8),
]
_FOUR_SLICES: list[_Shape] = [
    (0, 14, 4, (0, 1, 2, 3), 1),
    (7, 21, 1, (0, 1, 2, 3), 1),
    (1, 5, 2, (0, 2), 2),
    (8, 6, 1, (0, 2), 2),
    (3, 0, 1, (0,), 4),
]


def _profiles(shapes: list[_Shape], cells: str) -> tuple[CatalogProfile, ...]:
    """A model's profiles, from their shapes and one name/MiB/SMs cell for each."""
    rows = (cell.split("/") for cell in cells.split())
    return tuple(
        CatalogProfile(name, *shape, int(mib), int(sms))
        for shape, (name, mib, sms) in zip(shapes, rows, strict=True)
    )


_A100 = _profiles(
    _SEVEN_SLICES,
    "1g.5gb/4864/14 1g.5gb+me/4864/14 1g.10gb/9856/14 2g.10gb/9856/28 "
    "3g.20gb/19968/42 4g.20gb/19968/56 7g.40gb/40192/98",
)
_A100_80 = _profiles(
    _SEVEN_SLICES,
    "1g.10gb/9728/14 1g.10gb+me/9728/14 1g.20gb/19968/14 2g.20gb/19968/28 "
    "3g.40gb/40192/42 4g.40gb/40192/56 7g.80gb/80640/98",
)
_A30 = _profiles(
    _FOUR_SLICES,
    "1g.6gb/5952/14 1g.6gb+me/5952/14 2g.12gb/11968/28 2g.12gb+me/11968/28 4g.24gb/24000/56",
)
_H100 = _profiles(
    _SEVEN_SLICES,
    "1g.10gb/9984/16 1g.10gb+me/9984/16 1g.20gb/20096/26 2g.20gb/20096/32 "
    "3g.40gb/40448/60 4g.40gb/40448/64 7g.80gb/81152/132",
)
_H200 = _profiles(
    _SEVEN_SLICES,
    "1g.18gb/16384/16 1g.18gb+me/16384/16 1g.35gb/33280/26 2g.35gb/33280/32 "
    "3g.71gb/71424/60 4g.71gb/71424/64 7g.141gb/143360/132",
)
_B200 = _profiles(
    _SEVEN_SLICES,
    "1g.23gb/20992/18 1g.23gb+me/20992/18 1g.45gb/45312/30 2g.45gb/45312/36 "
    "3g.90gb/91648/72 4g.90gb/91648/72 7g.180gb/182784/148",
)

_QUARTERS, _HALVES = (0, 3, 6, 9), (0, 6)
_RTX_PRO = _profiles(
    [
        *((kind, id_, most, _QUARTERS, 3) for kind, id_, most in [(0, 14, 4), (7, 21, 1), (10, 47, 4), (13, 67, 4), (15, 65, 1)]),
        *((kind, id_, most, _HALVES, 6) for kind, id_, most in [(1, 5, 2), (11, 35, 2), (14, 66, 2), (16, 64, 1)]),
        (3, 0, 1, (0,), 12),
        (12, 32, 1, (0,), 12),
    ],
    "1g.24gb/24192/46 1g.24gb+me/24192/46 1g.24gb+gfx/24192/46 1g.24gb-me/24192/46 "
    "1g.24gb+me.all/24192/46 2g.48gb/48512/94 2g.48gb+gfx/48512/94 2g.48gb-me/48512/94 "
    "2g.48gb+me.all/48512/94 4g.96gb/97408/188 4g.96gb+gfx/97408/188",
)  # fmt: skip


def _without(queries: str) -> dict[str, int]:
    return {f"nvmlDeviceGet{query}": Code.NOT_SUPPORTED for query in queries.split()}


_ECC = "MemoryErrorCounter"
_GEFORCE = _without(_ECC)
_UNIFIED = _without(f"{_ECC} MemoryInfo MemoryInfo_v2 BAR1MemoryInfo PowerManagementLimit")

MODELS = {
    "a100": Model("NVIDIA A100-SXM4-40GB", 40960, 518, (8, 0), 0x20B0, 4, 400, (1410, 1215), 65536, _A100),
    "a100-80gb": Model("NVIDIA A100-SXM4-80GB", 81920, 869, (8, 0), 0x20B2, 4, 500, (1410, 1593), 131072, _A100_80),
    "a30": Model("NVIDIA A30", 24576, 412, (8, 0), 0x20B7, 4, 165, (1440, 1215), 32768, _A30),
    "h100": Model("NVIDIA H100 80GB HBM3", 81559, 479, (9, 0), 0x2330, 5, 700, (1980, 2619), 131072, _H100),
    "h200": Model("NVIDIA H200", 143771, 614, (9, 0), 0x2335, 5, 700, (1980, 3201), 262144, _H200),
    "b200": Model("NVIDIA B200", 183359, 728, (10, 0), 0x2901, 5, 1000, (1965, 3996), 262144, _B200),
    "rtxpro6000": Model("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, 640, (12, 0), 0x2BB5, 5, 600, (2430, 12481), 131072, _RTX_PRO),
    "l4": Model("NVIDIA L4", 23034, 470, (8, 9), 0x27B8, 4, 72, (2040, 6251), 32768),
    "l40s": Model("NVIDIA L40S", 46068, 609, (8, 9), 0x26B9, 4, 350, (2520, 9001), 65536),
    "v100": Model("Tesla V100-SXM2-32GB", 32768, 267, (7, 0), 0x1DB5, 3, 300, (1530, 877), 32768),
    "t4": Model("Tesla T4", 15360, 388, (7, 5), 0x1EB8, 3, 70, (1590, 5001), 256),
    "3090ti": Model("NVIDIA GeForce RTX 3090 Ti", 24564, 450, (8, 6), 0x2203, 4, 450, (2100, 10501), 256, errors=_GEFORCE),
    "gb10": Model("NVIDIA GB10", 0, 0, (12, 1), 0x2E12, 5, 0, (3003, 0), 0, errors=_UNIFIED),
}  # fmt: skip
