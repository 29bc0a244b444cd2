"""The faults of older Nomad releases that an operator must be told of."""

import re

from nomad_gpu.errors import Problem

_KEEPS_STOPPED_BATCH_JOBS = (1, 10, 3)


def lost_batch_problem(version: str) -> Problem | None:
    """What a client of this version does wrong when a batch allocation is stopped, if anything.

    An older client reports the killed task as a success. The servers then replace it only if they
    find room before that report comes.
    """
    numbers = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    if numbers is None or tuple(map(int, numbers.groups())) >= _KEEPS_STOPPED_BATCH_JOBS:
        return None
    return Problem(
        f"Nomad {numbers.group()} counts a stopped batch allocation as finished, unless its "
        "replacement can be placed at once",
        "upgrade this client to Nomad 1.10.3 or newer, or submit such jobs again yourself",
    )
