"""Which new card takes the place of which missing one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nomad_gpu.config import Config, parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.model import Epoch, Gpu, Scan


def after(*boots, config=None, **fields):
    """What is known after some boots. Each is like `a1 b2`: a card's name, and then its slot.

    The cards from x on are of another model.
    """
    observed = Observed()
    for boot, cards in enumerate(boots):
        gpus = tuple(
            Gpu(
                uuid, at, "L4" if uuid >= "x" else "H100", pci_bus_id=f"0000:0{slot}:00.0", **fields
            )
            for at, (uuid, slot) in enumerate(cards.split())
        )
        for _ in range(2):
            news = News(Scan(gpus, epoch=Epoch(str(boot))))
            observed = advance(observed, Intent(), news, config or Config(), boot + 1).observed
    return observed


@pytest.mark.parametrize(
    ("boots", "successors", "missing"),
    [
        (["a1 b2", "c1 d2"], {"a": "c", "b": "d"}, ""),
        (["a1 b2", "a1 c2"], {"b": "c"}, ""),
        (["a1 b2", "a1", "a1 c2"], {"b": "c"}, ""),
        (["a1 b2", "c2"], {"b": "c"}, "a"),
        (["a1 b2", "b1 c2"], {"a": "c"}, ""),  # a VM that got one of its cards again
        (["a1 b2", "c5 d6"], {"a": "c", "b": "d"}, ""),  # and one with new addresses
        (["a1 b2 c3", "d5 e6"], {"a": "d", "b": "e"}, "c"),
        (["a1 b2", "b1"], {}, "a"),  # the addresses closed up over a card that is gone
        (["a1 b2", "a1 c3"], {}, "b"),
        (["a1 b2", "a1 x2"], {}, "b"),
        (["a1", "b1", "a1"], {"b": "a"}, ""),
    ],
)
def test_who_succeeds_whom(boots, successors, missing):
    observed = after(*boots)
    assert {old: card.gpu.uuid for old, card in observed.successors.items()} == successors
    assert "".join(card.gpu.uuid for card in observed.cards if card.missing) == missing
    assert "".join(fault.gpu for fault in observed.health.faults) == missing


def test_a_card_that_was_only_late_has_no_successor():
    observed = after("a1", "c3")
    late = Gpu("a", 1, "H100", pci_bus_id="0000:01:00.0")
    scan = Scan((*observed.gpus, late), epoch=Epoch("1"))
    assert [card.predecessor for card in observed.with_scan(scan, Intent(), 3).cards] == ["", ""]


def boots():
    cards = st.lists(st.sampled_from("abcdefxyz"), unique=True, max_size=4)
    slots = st.permutations("12345")
    return st.builds(lambda *two: " ".join(map("".join, zip(*two, strict=False))), cards, slots)


@given(st.lists(boots(), min_size=1, max_size=4))
def test_no_loss_of_a_card_is_hidden(history):
    known = [card.gpu.uuid for card in after(*history).cards]
    assert {each[0] for each in history[-1].split()} <= set(known)
    for model in ("abcdef", "xyz"):
        most = max(sum(each[0] in model for each in cards.split()) for cards in history)
        assert sum(uuid in model for uuid in known) >= most


def test_a_successor_is_left_to_the_tool_that_partitioned_its_slot():
    config = parse_config({"mig_on_demand": [{}]})
    mine = after("a1", "b1", config=config, mig_capable=True)
    assert mine.on_demand.gpus == {"b"}
    theirs = after(
        "a1", "b1", config=config, mig_capable=True, mig_enabled=True, partitions_known=False
    )
    assert theirs.on_demand.left_alone == {"b"}
    assert theirs.cards[0].withheld_until
