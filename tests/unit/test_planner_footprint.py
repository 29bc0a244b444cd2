"""The planner runs for months, so what it keeps must not grow with the labels that it has seen."""

import gc
import tracemalloc

from support.planning import demand, sized
from support.sized_planning import Machine

from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.daemon.controllers.planner import memory_for_one_pass


def test_passes_with_new_labels_leave_little_behind():
    node = Machine("h100", "h100").look()

    def bytes_after(labels):
        for label in labels:
            asks = [demand(f"job-{n}", sized(f"{n}0GB@team-{label}")) for n in (1, 2, 4)]
            with memory_for_one_pass():
                assert all(note.served for note in plan([node], asks, PlannerMemory(), 0).notes)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = bytes_after(range(3))
        assert bytes_after(range(3, 53)) - before < 20_000
    finally:
        tracemalloc.stop()
