"""The requests that a session can make of its child process, declared once for both sides.

To add one, declare it here and write it in child/driver.py. `Session.ask` and `Session.ask_each`
then take it, and mypy checks both sides. Arguments and answers are pickled.

A position is the session's own index of a GPU. Once a GPU has been read, it goes by its UUID.
"""

from typing import Any, Protocol

from nomad_gpu.core.mig.steps import Step
from nomad_gpu.model import Gpu, Process, ProcessWork, Profile

# The fields of Readings. A plain tuple crosses the pipe several times faster than a named one.
PlainReadings = tuple[int | None, ...]


class Requests(Protocol):
    """What the child does for its parent. Any of these can raise a DriverError."""

    def greet(self) -> tuple[int, int] | None:
        """The stamp of the installed files.

        It comes before `start`, so that a slow interpreter is never taken for a hung driver.
        """

    def record(self, position: int) -> None:
        """Keeps what the driver answers about one GPU. It comes before `start`."""

    def recorded(self) -> list[Any]:
        """The answers kept since `record`, in the simulator's format."""

    def start(self) -> int:
        """Opens every GPU that is not hidden, and returns how many."""

    def identify(self, position: int) -> tuple[str, int | None]:
        """The UUID and the minor number, which even a lost GPU may still give."""

    def read_gpu(self, position: int, listen: bool) -> Gpu:
        """Describes a GPU, with its position as its index. `listen` registers for its events."""

    def is_as_read(self, uuid: str) -> bool:
        """Whether a full new reading is the same. False too if only a new session can tell."""

    def has_changed(self, uuid: str) -> bool:
        """Whether a few cheap queries show a change in the GPU's vitals, links or MIG mode."""

    def sample(self, uuid: str) -> dict[str, PlainReadings]:
        """The readings of the GPU's devices, by UUID."""

    def sample_with_extras(self, uuid: str) -> dict[str, PlainReadings]:
        """The same, once GPM and the card's counters have been read again."""

    def prepare_gpm(self, uuid: str) -> bool:
        """Takes one of the slow samples that an instance's GPM starts with. True if more remain."""

    def process_work(self, uuid: str) -> tuple[str, list[ProcessWork] | None]:
        """A whole GPU's UUID, and the processes that have worked on it since it was last asked."""

    def refusals(self, uuid: str) -> dict[str, int]:
        """NVML's code for each query that has failed in the GPU's readings so far, by its name."""

    def processes(self, uuid: str) -> list[Process]:
        """The processes that run work on the GPU's devices."""

    def large_processes(self, uuid: str) -> list[Process]:
        """The processes of only those devices that are over half full, since listing is slow."""

    def forward_events(self) -> None:
        """Starts sending the events of the GPUs read so far."""

    def events_are_failing(self) -> bool:
        """Whether the driver took the registrations, but fails every wait for an event."""

    def start_cuda(self) -> int:
        """What cuInit answers. It can take half a minute, so it needs a session of its own."""

    def compute_mode(self, uuid: str) -> int:
        """The compute mode, by NVML's number for it."""

    def set_compute_mode(self, uuid: str, mode: int) -> None:
        """Changes the compute mode."""

    def profiles(self, uuid: str) -> list[Profile]:
        """The MIG profiles that the GPU offers. It raises rather than return none."""

    def perform(self, uuid: str, step: Step) -> None:
        """Makes one MIG change."""

    def each(self, name: str, uuids: list[str]) -> dict[str, Any]:
        """The answer or the error of each GPU to one of the requests above. See `ask_each`."""
