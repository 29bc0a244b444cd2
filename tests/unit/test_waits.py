"""The hours waited, by request."""

import pytest
from support.planning import WHOLE_GPU, demand, sized

from nomad_gpu.cluster.job import Phase
from nomad_gpu.cluster.usage.hours import Period
from nomad_gpu.cluster.usage.waits import (
    MOST_REQUESTS,
    request_name,
    waiting_by_request,
    waits_in_queue,
)


@pytest.mark.parametrize(
    ("counts", "name"),
    [
        ([("20GB@sweep", 1)], "20GB"),
        ([("20GB", 2)], "2 20GB"),
        ([("gpu@train", 4)], "4 gpu"),
        ([("gpu", 1)] * 4, "4 gpu"),
        ([("gpu-memory", 8), ("gpu", 1)], "1 gpu + 8 gpu-memory"),
        ([("=cmd", 1)], "other"),
    ],
)
def test_a_request_is_named_without_its_label(counts, name):
    assert request_name(counts) == name


def test_a_wait_counts_for_each_allocation_and_only_within_the_period():
    asks = [demand("a", WHOLE_GPU, queued=3, since=0), demand("b", WHOLE_GPU, phase=Phase.RETRYING)]
    assert [each.hours_in(Period(3600, 10800)) for each in waits_in_queue(asks)] == [6]


def test_the_metric_has_a_bounded_number_of_series_and_loses_no_allocation():
    counts = waiting_by_request([demand(f"j{n}", sized(f"{n}MiB@{n}")) for n in range(1, 501)])
    assert (len(counts), sum(counts.values())) == (MOST_REQUESTS + 1, 500)
    assert waiting_by_request([]) == {"other": 0}
