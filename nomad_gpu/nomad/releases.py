"""The faults of older Nomad releases that an operator must be told of."""

import re

from nomad_gpu.errors import Problem

_KEEPS_STOPPED_BATCH_JOBS = (1, 10, 3)
_OPENS_PLUGIN_NODES = (1, 8, 1)


def _release_before(version: str, fixed_in: tuple[int, int, int]) -> str:
    """The release in a version's text if it is older than that one, or else nothing."""
    numbers = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return numbers.group() if numbers and tuple(map(int, numbers.groups())) < fixed_in else ""


def lost_batch_problem(version: str) -> Problem | None:
    """What a client of this version does wrong when a batch allocation is stopped, if anything.

    An older client reports the killed task as a success. The servers then replace it only if they
    find room before that report comes.
    """
    if not (release := _release_before(version, _KEEPS_STOPPED_BATCH_JOBS)):
        return None
    return Problem(
        f"Nomad {release} counts a stopped batch allocation as finished, unless its "
        "replacement can be placed at once",
        "upgrade this client to Nomad 1.10.3 or newer, or submit such jobs again yourself",
    )


def exec_problem(version: str) -> Problem | None:
    """Why the exec tasks of a client of this version get no GPU, if they do not."""
    if not (release := _release_before(version, _OPENS_PLUGIN_NODES)):
        return None
    return Problem(
        f"Nomad {release} does not let an exec task open its GPU",
        "upgrade this client to Nomad 1.8.1 or newer, or use another task driver",
    )
