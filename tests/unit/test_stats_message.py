from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from nomad_gpu.config import parse_config
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.readings import READINGS
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.usage.activity import Holding, Tally
from nomad_gpu.daemon.facts import HoldingsMeasured
from nomad_gpu.daemon.metrics import HELP
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.model import Device, Gpu, Readings
from nomad_gpu.plugin.stats_message import StatsMessage

GPUS = [Gpu(f"GPU-{n}", n, "L4", memory_mib=4096, power_limit_w=72) for n in range(3)]
SHARES = [{"match": ["1"], "replicas": 2}, {"match": ["2"], "memory_unit": "1GiB"}]
INVENTORY = build_inventory(
    Observed(tuple(map(KnownGpu, GPUS))), parse_config({"share": SHARES}), Intent()
)
HOLDER = Allocation("id", "default", "job", "group", "job.group[0]")
UNITS = [f"GPU-2::1024mib-{n}" for n in range(1, 5)]
ALL_ONES = Readings(*[1] * len(Readings._fields))

edits = st.dictionaries(
    st.sampled_from(Readings._fields), st.sampled_from([None, 0, 1, 2]), max_size=2
)


@given(st.lists(st.tuples(edits, st.sampled_from([None, 0, 0, 0, 5, 7])), max_size=8))
def test_a_kept_message_equals_a_new_one(steps):
    kept, now, snapshot = StatsMessage(), ALL_ONES, Snapshot(INVENTORY)
    for second, (edit, used) in enumerate(steps):
        now = now._replace(**edit)
        usage = Usage(HOLDER, Device(GPUS[1]), ("GPU-1::1-of-2",), used, 2048)
        usages = [usage] if used else []
        holdings = [Holding(each, 0.5, 1, Tally(now.gpu_percent, 0, second)) for each in usages]
        snapshot = replace(
            snapshot,
            observed=Observed(xid_counts={"GPU-0": {13: second // 3 + 1}}),
            readings={gpu.uuid: now for gpu in GPUS},
            usages=None if used is None else usages,
            holdings=None if used is None else holdings,
            has_all_holdings=used is not None,
            sampled_at=second + 0.25,
        )
        assert kept.of(snapshot) == StatsMessage().of(snapshot)


def entries_in(snapshot):
    groups = StatsMessage().of(replace(snapshot, readings={"GPU-2": ALL_ONES})).groups
    found = {name: each for group in groups for name, each in group.instance_stats.items()}
    assert all(each.HasField("stats") for each in found.values())  # or Nomad's CLI panics
    return [found.get(id_) for id_ in UNITS]


def test_units_are_reported_once_for_each_holder_and_once_for_the_free_part():
    snapshot = Snapshot(INVENTORY, has_all_holdings=True)
    free, *others = entries_in(snapshot)
    assert free.summary.string_val.value == "4 of 4 units free (4096 MiB)" and others == [None] * 3
    assert {row.stat for row in READINGS} <= set(free.stats.attributes)

    # Nomad warns of every id of a running task that has no entry.
    snapshot = replace(snapshot, reserved=dict.fromkeys(UNITS[:2], 0.0))
    assert [each is not None for each in entries_in(snapshot)] == [True, True, True, False]

    usage = Usage(HOLDER, Device(GPUS[2]), tuple(UNITS[:2]), 700, 2048)
    snapshot = HoldingsMeasured([Holding(usage, 0.5, 1)], are_all=True).shown_in(snapshot)
    first, second, free, last = entries_in(replace(snapshot, usages=[usage]))
    summary = first.summary
    assert (summary.int_numerator_val.value, summary.int_denominator_val.value) == (700, 2048)
    assert second.summary.string_val.value == "counted in 1024mib-1" and not second.stats.attributes
    assert "Temperature" in free.stats.attributes and last is None and not snapshot.reserved

    assert None not in entries_in(replace(snapshot, has_all_holdings=False))


def test_the_table_has_every_reading_and_each_has_a_metric():
    without_a_row = {"bar1_mib", "working", "stuck_percent"}
    assert {row.name for row in READINGS} == set(Readings._fields) - without_a_row
    assert {row.metric for row in READINGS} <= set(HELP)
