"""A utilization figure that stays up with nothing running, and work that only looks like it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.controllers import allocation

from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.usage.activity import Verdict, Window, conducts_in
from nomad_gpu.core.usage.stuck import Evidence, StuckCheck
from nomad_gpu.model import Device, Gpu, ProcessWork, Readings
from nomad_gpu.nvidia.child.gpm import _activity_of

EMPTY = Evidence(has_memory_in_use=False, has_process=False)
QUIET, FULL = Readings(gpu_percent=0, working=False), Readings(gpu_percent=100, working=True)


def checked(*samples):
    """The figure and the verdict after each of these samples, which are a second apart."""
    check = StuckCheck()
    results = (check.checked(*sample, now) for now, sample in enumerate(samples))
    return [(each.busy_percent, each.working) for each in results]


@pytest.mark.parametrize(
    "stuck", [FULL, FULL._replace(gpu_percent=3), FULL._replace(gpu_percent=0, decoder_percent=40)]
)
def test_any_figure_that_outlasts_its_process_becomes_0(stuck):
    results = checked((stuck, Evidence(True)), *[(stuck, EMPTY)] * 12)
    assert results == [(stuck.busy_percent, True)] * 11 + [(0, False)] * 2


def test_a_figure_that_was_up_from_the_start_is_never_charged():
    assert checked(*[(FULL, EMPTY)] * 11) == [(None, None)] * 10 + [(0, False)]


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (Evidence(True, False), (100, True)),  # a pid namespace hides the process
        (Evidence(False, True), (100, True)),
        (Evidence(None, None), (100, True)),
        (Evidence(False, None), (None, None)),  # the list cannot be read
        (Evidence(None, False), (None, None)),  # the memory is the system's
        (Evidence(False, False, engines_may_have_run=True), (None, None)),
    ],
)
def test_it_takes_all_the_evidence_to_call_a_device_idle(evidence, expected):
    assert checked(*[(FULL, evidence)] * 30)[-1] == expected


def test_a_stuck_figure_that_falls_shows_that_a_process_came_and_went():
    results = checked(*[(FULL, EMPTY)] * 11, *[(QUIET, Evidence())] * 2)
    assert results[-3:] == [(0, False), (0, True), (0, False)]


answers = st.sampled_from([False, False, False, True, None])
runs = st.tuples(
    st.sampled_from([0, 99, 100]),
    st.builds(Evidence, answers, answers, st.booleans()),
    st.integers(1, 15),
)


@given(st.lists(runs, max_size=8))
def test_only_ten_seconds_of_one_figure_on_an_empty_device_overrule_the_driver(runs):
    samples = [
        (Readings(gpu_percent=percent, working=percent > 0), evidence)
        for percent, evidence, seconds in runs
        for _ in range(seconds)
    ]
    for at, (_, working) in enumerate(checked(*samples)):
        if samples[at][0].working and working is False:
            assert samples[max(at - 10, 0) : at + 1] == [(samples[at][0], EMPTY)] * 11


@pytest.mark.parametrize(
    ("sm_percent", "work", "expected"),
    [
        (None, {"GPU-0": []}, Verdict.RESTED),
        (0, {}, Verdict.RESTED),
        (None, {"GPU-0": [ProcessWork(7, 5)]}, Verdict.WORKED),
        (None, {}, Verdict.PERHAPS_WORKED),
    ],
)
def test_a_stuck_card_is_idle_only_if_a_short_process_would_show(sm_percent, work, expected):
    sample = QUIET._replace(stuck_percent=100, sm_percent=sm_percent)
    usage = Usage(allocation("a"), Device(Gpu("GPU-0", 0)), ("GPU-0",), 0, None)
    (conduct,) = conducts_in(Window(0, 5, [{"GPU-0": sample}], work), [usage], True, {})
    assert conduct.verdict is expected and not conduct.percent


@pytest.mark.parametrize(("sm_percent", "expected"), [(0.001, False), (0.02, True)])
def test_noise_from_gpm_does_not_bear_a_stuck_figure_out(sm_percent, expected):
    any_work, sms = 1, 2  # the ids of GPM's metrics
    activity = _activity_of({any_work: 100, sms: sm_percent}, has_failure=False)
    assert activity.engines_may_have_run is expected
