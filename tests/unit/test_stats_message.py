from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from nomad_gpu.config import parse_config
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.model import Device, Gpu, Readings
from nomad_gpu.plugin.stats_message import StatsMessage

GPUS = [Gpu(f"GPU-{n}", n, "L4", memory_mib=4096, power_limit_w=72) for n in range(3)]
SHARES = [{"match": ["1"], "replicas": 2}, {"match": ["2"], "memory_unit": "2GiB"}]
INVENTORY = build_inventory(
    Observed(tuple(map(KnownGpu, GPUS))), parse_config({"share": SHARES}), Intent()
)
HOLDER = Allocation("id", "default", "job", "group", "job.group[0]")

edits = st.dictionaries(
    st.sampled_from(Readings._fields), st.sampled_from([None, 0, 1, 2]), max_size=2
)


@given(st.lists(st.tuples(edits, st.sampled_from([None, 0, 0, 0, 5, 7])), max_size=8))
def test_a_kept_message_equals_a_new_one(steps):
    kept, now, snapshot = (
        StatsMessage(),
        Readings(*[1] * len(Readings._fields)),
        Snapshot(INVENTORY),
    )
    for second, (edit, used) in enumerate(steps):
        now = now._replace(**edit)
        usage = Usage(HOLDER, Device(GPUS[1]), ("GPU-1::1-of-2",), used, 2048)
        usages = [usage] if used else []
        if used is None:
            usages = None
        snapshot = replace(
            snapshot,
            readings={gpu.uuid: now for gpu in GPUS},
            usages=usages,
            sampled_at=second + 0.25,
        )
        assert kept.of(snapshot) == StatsMessage().of(snapshot)
