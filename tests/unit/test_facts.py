"""The facts that are applied by the names of their fields, which mypy cannot check."""

from typing import get_type_hints

import pytest

from nomad_gpu.core.records import Observed
from nomad_gpu.daemon.facts import PassingFact, StoredFact
from nomad_gpu.daemon.snapshot import Snapshot


@pytest.mark.parametrize(
    ("kind", "method", "record"),
    [(StoredFact, "applied_to", Observed), (PassingFact, "shown_in", Snapshot)],
)
def test_each_field_has_the_name_and_type_of_the_one_that_it_replaces(kind, method, record):
    plain = [fact for fact in kind.__subclasses__() if method not in vars(fact)]
    assert plain
    for fact in plain:
        assert get_type_hints(fact).items() <= get_type_hints(record).items(), fact
