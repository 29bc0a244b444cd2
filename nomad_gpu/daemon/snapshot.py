"""What the monitor publishes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nomad_gpu.core.offers.inventory import Inventory
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.model import Readings


@dataclass(frozen=True)
class Snapshot:
    inventory: Inventory = field(default_factory=Inventory)
    observed: Observed = field(default_factory=Observed)
    intent: Intent = field(default_factory=Intent)
    complete: bool = False  # the driver answered for every GPU that it lists
    readings: Mapping[str, Readings] = field(default_factory=dict)
    usages: Sequence[Usage] | None = None  # of shares; None without Nomad's API
    sampled_at: float = 0.0

    @property
    def inputs(self) -> tuple[Observed, Intent, bool]:
        return self.observed, self.intent, self.complete
