"""A job that is at a limit is judged, and one that is just past it is not."""

from dataclasses import replace

import pytest
from support.planning import at_least, demand

from nomad_gpu.cluster.job import Constraint
from nomad_gpu.cluster.scheduling.constraints import attributes_meet
from nomad_gpu.cluster.scheduling.limits import UnjudgedError, require_within_limits


def group(*requests, constraints=()):
    return demand("job", *requests, constraints=tuple(constraints)).group


def rules(count):
    return [Constraint("${meta.rack}", "!=", str(n)) for n in range(count)]


PLAIN = replace(at_least(1), constraints=())
SIZED = {
    "device blocks in one group": (64, lambda n: [group(*[PLAIN] * n)]),
    "different device blocks in one group": (8, lambda n: [group(*map(at_least, range(n)))]),
    "device blocks": (256, lambda n: [group(PLAIN)] * n),
    "different constraints and affinities": (
        100,
        lambda n: [group(at_least(1), constraints=rules(n - 2))] * 2,
    ),
    "characters in its constraints and affinities": (
        100_000,
        lambda n: [group(PLAIN, constraints=[Constraint("a", "=", "b" * (n - 1))])],
    ),
}


@pytest.mark.parametrize("what", SIZED)
def test_each_limit_is_exact_and_named(what):
    most, groups_with = SIZED[what]
    require_within_limits(groups_with(most))
    with pytest.raises(UnjudgedError) as raised:
        require_within_limits(groups_with(most + 1))
    assert raised.value.cause == f"it has {most + 1:,} {what}, and the limit is {most:,}"


def test_only_groups_that_ask_for_gpus_count():
    require_within_limits([group(constraints=rules(300)), group(PLAIN)])
    with pytest.raises(UnjudgedError):
        require_within_limits([group(PLAIN, constraints=rules(300))])


def test_a_version_of_thousands_of_digits_meets_nothing():
    assert not attributes_meet(
        {"meta.tool": "9" * 5000}, Constraint("${meta.tool}", "version", "> 1")
    )
