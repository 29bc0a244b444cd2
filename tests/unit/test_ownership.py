"""Which cards follow the queue, as the plugin and other tools change them."""

from dataclasses import replace

import pytest
from support.planning import gpu

from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.on_demand.ownership import why_fixed
from nomad_gpu.core.records import AppliedLayout, Intent, Observed, OnDemand, Repartition
from nomad_gpu.core.requests import Operation, Request, Run, Source
from nomad_gpu.model import Epoch, Scan, Vitals

CONFIG = parse_config({"mig_on_demand": [{}]})
HALF, SMALL = {0: "3g.40gb"}, {6: "1g.10gb"}
IN_A_VM = {"kind": "a100-80gb", "vitals": Vitals(passed_through=True)}


class Card:
    """One card under a plugin. Each step returns whether it then follows the queue."""

    def __init__(self, stored=None, **model):
        self.observed, self.intent, self._model = stored or Observed(), Intent(), model
        self.boot, self.now = "first", 0.0

    def seen_with(self, layout, **misread):
        read = replace(gpu("GPU-0", layout=layout, **self._model), **misread)
        scan = Scan((read,), epoch=Epoch(self.boot))
        self.observed = advance(self.observed, self.intent, News(scan), CONFIG, self.now).observed
        return "GPU-0" in self.observed.on_demand.gpus

    def begin(self, before, after, stalled=False):
        run = Run("run", Request(Operation.ON_DEMAND, ("GPU-0",), Source.ON_DEMAND, False))
        previous, target = (gpu("GPU-0", layout=each).layout for each in (before, after))
        record = Repartition(target, previous, frozenset(), 1, "", stalled=stalled, run=run)
        self.intent.changes["GPU-0"] = record

    def changed_on_demand(self, before, after):
        self.begin(before, after)
        assert self.seen_with(before) and self.seen_with({})
        del self.intent.changes["GPU-0"]
        return self.seen_with(after)

    def why(self):
        return why_fixed(self.observed.gpus[0], self.observed.on_demand, self.intent, CONFIG)


def ours(layout):
    card = Card()
    assert card.seen_with(None) and card.changed_on_demand(None, layout)
    return card


def test_the_block_implies_the_type_unless_that_is_set():
    assert (CONFIG.mig_device_type, parse_config({}).mig_device_type) == ("gpu-mig", "gpu")
    assert parse_config({"mig_on_demand": [{}], "mig_device_type": "gpu"}).mig_device_type == "gpu"


def test_another_s_layout_is_left_alone_even_while_it_is_being_remade_until_mig_is_off():
    card = Card()
    assert [card.seen_with(each) for each in (HALF, {}, SMALL)] == [False] * 3
    assert "`nomad-gpu mig apply --gpu 0 --layout off` hands it over" in card.why()
    assert card.seen_with(None)


def test_a_card_on_which_someone_turns_mig_on_is_theirs_but_one_that_is_found_empty_is_not():
    card = Card()
    assert [card.seen_with(None), card.seen_with({})] == [True, False]
    assert Card().seen_with({})


def test_our_instances_keep_a_card_ours_and_one_more_from_another_tool_does_not():
    card = ours(HALF)
    assert card.changed_on_demand(HALF, HALF | SMALL)
    assert card.seen_with(HALF)
    assert not card.seen_with(HALF | SMALL)  # the very one that was ours a moment ago


@pytest.mark.parametrize(("layout", "follows"), [(None, True), ({}, True), (HALF, False)])
def test_instances_that_are_there_after_a_reboot_are_not_ours(layout, follows):
    card = ours(HALF)
    card.boot = "second"
    assert card.seen_with(layout) == follows
    assert not (follows and card.observed.cards[0].withheld_until)


@pytest.mark.parametrize(("model", "at_boot"), [({}, None), (IN_A_VM, {})])
def test_after_a_reboot_the_tool_that_made_a_layout_has_time_to_make_it_again(model, at_boot):
    card = Card(**model)
    card.seen_with(HALF)
    card.boot = "second"
    assert not card.seen_with(at_boot) and card.observed.cards[0].withheld_until
    card.now = 121
    assert card.seen_with(at_boot)


def test_a_failed_listing_of_the_instances_changes_no_card_s_owner():
    card, other = ours(HALF), Card(**IN_A_VM)
    other.seen_with(HALF)
    for each, follows in ((card, True), (other, False)):
        assert each.seen_with(HALF, partitions=(), partitions_known=False) == follows
        assert each.seen_with(HALF) == follows


def test_tidying_up_after_a_kill_does_not_adopt_what_another_tool_has_made_since():
    card = Card()
    card.seen_with(None)
    card.begin(None, HALF)
    card.seen_with(None)
    card.begin(None, HALF, stalled=True)
    assert card.seen_with(HALF)  # the plugin is back, and this is what it was making
    card.boot = "second"
    assert not card.seen_with(HALF)
    card.begin(HALF, HALF)
    assert not card.seen_with(HALF)
    card.intent.changes.clear()
    assert not card.seen_with(HALF)


def test_an_applied_layout_that_another_tool_has_cut_down_is_still_not_ours():
    card = ours(HALF | SMALL)
    card.intent.layouts["GPU-0"] = AppliedLayout(card.observed.gpus[0].layout, Epoch(card.boot))
    assert not card.seen_with(HALF | SMALL)
    card.intent.layouts.clear()
    assert not card.seen_with(HALF)


def test_a_card_that_cannot_turn_mig_off_is_handed_over_by_emptying_it():
    card = Card(**IN_A_VM)
    assert not card.seen_with(HALF) and "removing its instances" in card.why()
    assert card.seen_with({})


def test_a_card_that_the_last_release_was_reshaping_goes_on():
    stored = replace(Observed(), on_demand=OnDemand(frozenset(["GPU-0"])))
    card = Card(stored)
    assert card.seen_with(HALF) and card.seen_with(HALF)
    assert not card.seen_with(HALF | SMALL)
    subdivided = replace(gpu("GPU-0", layout=HALF).partitions[0], compute=(1, 1))
    assert not Card(stored).seen_with(HALF, partitions=(subdivided,))
