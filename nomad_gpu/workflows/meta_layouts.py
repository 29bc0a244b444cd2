"""Makes the layouts that node meta asks for, and says for each GPU what came of it."""

from collections.abc import Mapping

from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.layout import describe, parse_request, solve
from nomad_gpu.core.mig.meta import RETRY, one_line
from nomad_gpu.core.mig.steps import steps_towards
from nomad_gpu.core.records import MetaResult, Observed
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.errors import BusyError, CalledOffError, NomadError, NomadGpuError, RefusedError
from nomad_gpu.workflows import runner
from nomad_gpu.workflows.execution import Hooks
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.mig_plan import read_tables


def apply(
    local: LocalNode, observed: Observed, texts: Mapping[str, str], hooks: Hooks
) -> dict[str, MetaResult]:
    """Re-partitions each GPU in `texts`, by UUID, with nobody watching.

    Raises BusyError for what may pass, and CalledOffError. Any other failure is in the results.
    """
    layouts = {uuid: parse_request(text) for uuid, text in texts.items()}
    seconds = local.config.drain_seconds
    request = Request(
        Operation.REPARTITION, tuple(texts), Source.NODE_META, True, seconds, layouts=layouts
    )
    cards = [card for card in observed.cards if card.gpu.uuid in texts]
    failures: dict[str, str] = {}  # by the GPU's name
    failed_with: tuple[str, ...] = ()
    try:
        runner.run(local, request, observed, hooks)
    except (BusyError, CalledOffError):
        raise
    except runner.GpusFailedError as error:
        failures = {name: f"{name}: {why}" for name, why in error.by_gpu.items()}
    except NomadGpuError as error:
        if isinstance(error, NomadError) and error.is_transient:
            raise BusyError(str(error)) from None
        failures, failed_with = {card.name: f"{error}; {RETRY}" for card in cards}, tuple(texts)
    intent, results = local.store.read_intent(), {}
    for card in cards:
        uuid, failure = card.gpu.uuid, one_line(failures.get(card.name, ""))
        layout = card.gpu.layout if failure else intent.applied_layout(uuid)
        results[uuid] = MetaResult(texts[uuid], layout, card.epoch, failure, failed_with)
    return results


def adopt(local: LocalNode, card: KnownGpu, text: str) -> MetaResult:
    """The result for a value that an operator or an earlier release may have applied.

    It only reads the GPU.
    """
    try:
        request = parse_request(text)
        _, (table,) = read_tables(local, lambda gpus: {card.gpu.uuid: request})
        gpu = table.gpu
        if steps_towards(gpu, solve(gpu, table.profiles, request, ())):
            raise RefusedError(f"{card.name} has the layout {describe(gpu.layout)}")
    except NomadGpuError as error:
        failure = one_line(f"{error}; {RETRY}")
        return MetaResult(text, card.gpu.layout, card.epoch, failure)
    return MetaResult(text, gpu.layout, card.epoch)
