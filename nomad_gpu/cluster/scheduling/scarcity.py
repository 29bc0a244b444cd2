"""Ranks the models of card that would do for a request, so that the scarce ones are spared."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.scheduling.kinds import Fits, fit_of
from nomad_gpu.core.on_demand.messages import CardModel

_MEMORY_STEP_MIB = 4096  # cards that are sold with the same memory differ by less


class Scarcity:
    """How some models stand, while some requests wait.

    A model is the scarcer, the more of those requests need it where another has a choice. After
    that, it is the scarcer for having more memory, and then for being newer: more jobs may need it.
    """

    def __init__(self, models: Sequence[CardModel], waiting: Iterable[DeviceRequest]) -> None:
        self._models = models
        self._needs = {self._makes_for(request) for request in set(waiting)}
        self._fits: dict[DeviceRequest, Fits] = {}

    def fits_for(self, request: DeviceRequest) -> Fits:
        """How each model suits the request, with its scarcity."""
        if request not in self._fits:
            own = self._makes_for(request)
            choosier = [makes for makes in self._needs if not own <= makes]
            fits = {}
            for model in self._models:
                fit, rivals = fit_of(request, model), sum(model.name in each for each in choosier)
                fits[model] = fit and fit._replace(scarcity=(rivals, *_worth(model)))
            self._fits[request] = fits
        return self._fits[request]

    def _makes_for(self, request: DeviceRequest) -> frozenset[str]:
        return frozenset(model.name for model in self._models if fit_of(request, model))


@lru_cache(maxsize=1024)
def _worth(model: CardModel) -> tuple[float, float]:
    """A card's memory, in coarse steps, and its compute capability."""
    memory = max(kind.total_mib for kind in model.kinds)
    known = dict(model.kinds[0].attributes).get("compute_capability")
    capability = known.value if known and isinstance(known.value, float) else 0.0
    return round(memory / _MEMORY_STEP_MIB), capability
