"""The protocol of a controller, which looks at the two published values and acts on the node.

It keeps its own timers, and never learns of the monitor or of another controller.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from nomad_gpu.core.records import Observed
from nomad_gpu.daemon.facts import Fact
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.errors import NomadError
from nomad_gpu.workflows.local_node import LocalNode

SOON = 0.5  # when to look again at something that is under way


def retry_pause(
    error: NomadError, failure: str, warning_log: WarningLog, after_refusal: float = 30.0
) -> float:
    """The seconds until Nomad is asked again. A refusal is warned of, under the topic `failure`.

    An outage is not, since the allocation watch reports that.
    """
    if error.is_transient:
        return 2.0
    warning_log.update(failure, f"{failure}: {error}")
    return after_refusal


class Controller(Protocol):
    """Code by which the plugin acts on its own. It has a thread, so a step may wait on Nomad."""

    name: str  # of its thread
    failure: str  # how the warning begins when a step raises

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        """Does what is due, and returns the seconds until it must look again, or None.

        It is also called whenever the GPUs, the intent or the allocations change, and soon after
        it raises.
        """


@dataclass(frozen=True)
class Tools:
    """All that a controller can reach. A test gives it a clock and a `post` of its own."""

    local: LocalNode
    post: Callable[[Fact], None]  # to the monitor
    latest: Callable[[], Snapshot]  # for the last check before a stop, after any wait for Nomad
    stored: Observed  # as it was at the start, for a controller to carry on from
    monotonic: Callable[[], float] = time.monotonic
    warning_log: WarningLog = field(default_factory=WarningLog)
    wake: Callable[[], None] = lambda: None  # has every controller take a step, from any thread
