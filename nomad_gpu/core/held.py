"""What a node tells of its allocations to tokens that may not read them: all but whose they are.

Nomad hides other namespaces' allocations from a team's token, which would take their devices for
free. Other releases read this message: give each new field a default, and rename none.
"""

from collections.abc import Sequence

import msgspec

from nomad_gpu.core.allocations import Allocation, Amounts, Grant

FORMAT = 1
# Followed by a node's id. It is in this folder since the node policy has always let nodes write
# there. A node on which nothing runs has no such variable.
HELD = "on-demand/held/"

_SHORT_ID = 8  # as much of an allocation's id as the device statistics show
_NO_NAME = "another team"


class NamelessAllocation(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one live allocation takes of its node."""

    id: str  # only its beginning
    kind: str
    amounts: Amounts
    grants: tuple[Grant, ...] = ()
    ports: tuple[int, ...] = ()


class Held(msgspec.Struct, frozen=True):
    """All that is taken of one node."""

    format: int
    allocations: tuple[NamelessAllocation, ...] = ()


def held_by(allocations: Sequence[Allocation]) -> Held:
    """The message of a node that has those allocations."""
    nameless = (
        NamelessAllocation(a.id[:_SHORT_ID], a.kind, a.amounts, a.grants, tuple(sorted(a.ports)))
        for a in sorted(allocations, key=lambda each: each.id)
        if a.alive
    )
    return Held(FORMAT, tuple(nameless))


def hidden_in(held: Held, visible: Sequence[Allocation], node_id: str) -> list[Allocation]:
    """The allocations in a node's message that are not among the `visible` ones.

    The message is the older of the two. So one whose device a visible allocation has, has ended.
    """
    ids = {each.id[:_SHORT_ID] for each in visible}
    taken = {grant for each in visible for grant in each.grants}
    return [
        Allocation(
            each.id,
            namespace="",
            job=_NO_NAME,
            group="",
            name=_NO_NAME,
            kind=each.kind,
            grants=each.grants,
            node=node_id,
            amounts=each.amounts,
            ports=frozenset(each.ports),
        )
        for each in held.allocations
        if each.id not in ids and taken.isdisjoint(each.grants)
    ]
