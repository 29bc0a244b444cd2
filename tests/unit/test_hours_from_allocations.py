"""GPU-hours from Nomad's own records follow the plugin's rule."""

from dataclasses import replace

import pytest
from support.controllers import allocation

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.usage.from_allocations import HardwareSizes, HeldSpan, TimeUsed, hours_of
from nomad_gpu.cluster.usage.hours import Period
from nomad_gpu.config import parse_config
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.offers.summary import summarize
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.budgets import usages
from nomad_gpu.core.usage.activity import holder_key
from nomad_gpu.core.usage.parts import parts_held
from nomad_gpu.model import Gpu, MigDevice

WHOLE = Gpu("GPU-0", 0, "NVIDIA A30", memory_mib=24576, reserved_mib=412, slices=4, numa_node=1)
HALF = MigDevice("MIG-0", 0, "NVIDIA A30 MIG 2g.12gb", "2g.12gb", memory_mib=11968)
SLICED = replace(WHOLE, mig_enabled=True, mig_devices=(HALF,))
DAY = Period(0, 86400)


def node_with(gpu, **settings):
    observed, config = Observed((KnownGpu(gpu),)), parse_config(settings)
    inventory = build_inventory(observed, config, Intent())
    pools = [
        DeviceGroup(
            "node", g.type, g.name, g.attributes, tuple(DeviceId(each.id) for each in g.offers)
        )
        for g in inventory.groups
    ]
    summary = summarize(observed, Intent(), inventory, config, (), 0)
    return Node("node", tuple(pools), summary_text=summary), list(inventory.health)


@pytest.mark.parametrize("gpu", [WHOLE, SLICED], ids=["whole", "sliced"])
@pytest.mark.parametrize(
    "share", [[], [{"replicas": 3, "mps": True}], [{"memory_unit": "1GiB"}]], ids=str
)
def test_both_sources_give_the_same_part(gpu, share):
    node, grants = node_with(gpu, share=share, group_by="numa")
    holder = replace(allocation("job"), grants=tuple(grants[:2]))
    (hours,), warnings = hours_of([HeldSpan(holder, 0, 3600)], DAY, HardwareSizes([node]), {})
    (part,) = parts_held(usages([holder], gpu.devices, (), {}))
    assert (hours.model, hours.held, warnings) == ("NVIDIA A30", pytest.approx(part), [])


def test_only_the_time_in_the_period_counts_and_only_a_running_holder_s_use():
    holder = allocation("job", Grant("gpu", "L4", "GPU-0"))
    spans = [
        HeldSpan(holder, -900, -1),
        HeldSpan(holder, -7200, 3600),
        HeldSpan(holder, 79200, None),
    ]
    used = {holder_key("job", "GPU-0"): TimeUsed(900, 3600, DAY.end)}
    ended, running = hours_of(spans, DAY, HardwareSizes([]), used)[0]
    assert (ended.held, ended.measured) == (1, 0)
    assert (running.held, running.measured, running.used) == (2, 1, 0.25)
    (earlier,) = hours_of(spans, Period(7200, DAY.end - 3600), HardwareSizes([]), used)[0]
    assert (earlier.held, earlier.measured) == (1, 0)


def test_hardware_that_no_node_has_any_more_is_warned_of():
    grants = [node_with(SLICED)[1][0], node_with(WHOLE, share=[{"memory_unit": "1GiB"}])[1][0]]
    spans = [HeldSpan(allocation("job", grant), 0, 3600) for grant in grants]
    hours, warnings = hours_of(spans, DAY, HardwareSizes([]), {})
    assert [each.held for each in hours] == [pytest.approx(2 / 7)]
    assert "taken to have 7 slices" in warnings[0] and "are left out" in warnings[1]
