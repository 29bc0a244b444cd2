"""How long a card is left alone after a change on demand has failed."""

import pytest
from support.controllers import WHOLE, Bench

from nomad_gpu.daemon.on_demand.card_trials import CardTrials
from nomad_gpu.errors import BusyError, DriverError, ModePendingError, RefusedError, StateError
from nomad_gpu.model import IN_USE


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path / "state", CardTrials)
    bench.sees(WHOLE)
    return bench


def pause_after(bench, error):
    """The seconds until the card may be changed again."""
    trials, began = bench.controller, bench.now
    trials.note_failure(WHOLE, error)
    trials.note_change(WHOLE.uuid)
    while (found := trials.limits(bench.snapshot, [])).failures or found.stuck_modes:
        bench.now += 5
    return bench.now - began


@pytest.mark.parametrize(
    ("error", "pauses"),
    [
        (BusyError("in use"), [5, 10, 20, 40, 80, 160, 300, 300]),
        (DriverError("in use", IN_USE), [5, 10, 20]),
        (ModePendingError("in use", IN_USE), [5, 10, 20, 40, 80, 160, 320, 640, 1280, 1800]),
        (DriverError("unknown error", 999), [300, 300]),
        (RefusedError("another tool has just changed it"), [300]),
        (ModePendingError("needs a reset"), [1800]),
        (StateError("cannot lock"), [300]),
    ],
)
def test_only_a_card_that_was_in_use_is_tried_again_in_seconds(bench, error, pauses):
    assert [pause_after(bench, error) for _ in pauses] == pauses


def test_the_pause_is_short_again_after_a_success_or_a_quiet_time(bench):
    error = BusyError("in use")
    assert [pause_after(bench, error) for _ in range(2)] == [5, 10]
    bench.controller.note_change(WHOLE.uuid)
    assert [pause_after(bench, error) for _ in range(2)] == [5, 10]
    bench.now += 3600
    assert pause_after(bench, error) == 5


def test_a_state_dir_that_cannot_be_written_holds_cards_back_only_while_that_lasts(bench):
    trials, folder = bench.controller, bench.local.store.folder
    folder.touch()
    trials.note_failure(WHOLE, StateError("cannot write"))
    assert "cannot write to" in trials.limits(bench.snapshot, []).state_problem
    assert trials.has_failed(WHOLE.uuid) and trials.awaits_retry

    folder.unlink()
    assert not trials.limits(bench.snapshot, []).state_problem
    assert not (trials.has_failed(WHOLE.uuid) or trials.awaits_retry)
