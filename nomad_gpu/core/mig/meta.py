"""The node meta keys for MIG layouts: what they ask of each GPU, and what is true of that."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.config import Config
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig import restore
from nomad_gpu.core.mig.layout import describe, device_counts, parse_request
from nomad_gpu.core.records import Intent, MetaResult
from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Gpu, Layout
from nomad_gpu.text import printable

LAYOUT_KEY = "gpu.mig.layout"
STATE_KEY = "gpu.mig.state"
STATE_FOR_KEY = "gpu.mig.state_for"
WAITING_KEY = "gpu.mig.waiting_for"
RETRY = f"set {STATE_KEY}=pending to apply it again"
_LONGEST_TEXT = 500
_ALLOCATION = re.compile(r"\[\d+\] \((\w{8})\)")  # the end of `job.group[0] (1234abcd)`

Wanted = Mapping[str, str]  # the layout keys, with their values


@dataclass(frozen=True)
class LayoutState:
    """How one GPU, or all of them, stand against the meta. With neither field, it is applied."""

    failure: str = ""
    waiting_for: str = ""


def wanted_in(meta: Mapping[str, str]) -> dict[str, str]:
    return {
        key: text
        for key, text in meta.items()
        if (key == LAYOUT_KEY or key.startswith(f"{LAYOUT_KEY}.")) and text.strip()
    }


def check(wanted: Wanted, gpus: Sequence[Gpu]) -> None:
    """Raises for a key that names no GPU, or a value that is no layout, even one that is unused."""
    keys = [_key_of(gpu) for gpu in gpus]
    if unknown := sorted(wanted.keys() - {LAYOUT_KEY, *keys}):
        raise RefusedError(f"{unknown[0]} names no GPU here", fix=f"the keys are {', '.join(keys)}")
    for key, text in sorted(wanted.items()):
        try:
            parse_request(text)
        except RefusedError as error:
            raise error.within(key) from None


def text_for(gpu: Gpu, wanted: Wanted, config: Config) -> str | None:
    """The value that applies to a GPU: its own key's, or else the one for all that have MIG."""
    if _key_of(gpu) in wanted:
        return wanted[_key_of(gpu)]
    if gpu.mig_capable and gpu.uuid not in config.ignored_gpu_ids:
        return wanted.get(LAYOUT_KEY)
    return None


def _key_of(gpu: Gpu) -> str:
    return f"{LAYOUT_KEY}.gpu{gpu.index}"


def results_kept(
    cards: Sequence[KnownGpu], intent: Intent, wanted: Wanted, config: Config, retry: bool
) -> dict[str, MetaResult]:
    """The stored results that still count. A GPU that loses its own is re-partitioned again.

    That happens if its value has changed, if a reboot has left it without the layout and without
    one to restore, or if it has failed and the operator asks for a `retry`.
    """
    results, kept, changed = intent.meta_results or {}, {}, set()
    for card in cards:
        uuid, text = card.gpu.uuid, text_for(card.gpu, wanted, config)
        if text != text_for(card.gpu, intent.meta_layouts, config):
            changed.add(uuid)
        elif text and (result := results.get(uuid)):
            state = state_of(card, result, text, intent, config)
            is_new_epoch = result.epoch != card.epoch and not state.waiting_for
            was_lost = is_new_epoch and not result.failure and uuid not in intent.layouts
            if not (state.failure and (retry or (was_lost and result.text == text))):
                kept[uuid] = replace(result, epoch=card.epoch) if is_new_epoch else result
    return {uuid: each for uuid, each in kept.items() if not changed & set(each.failed_with)}


def changed_since_failure(card: KnownGpu, result: MetaResult, intent: Intent) -> bool:
    """Whether someone has given the GPU another layout, which may be the one that failed."""
    is_at_rest = not (card.problem or card.closed or card.gpu.uuid in intent.changes)
    is_same = _has_same_devices(card.gpu.layout, result.layout)
    return bool(result.failure) and is_at_rest and not is_same


def state_of(
    card: KnownGpu, result: MetaResult | None, text: str, intent: Intent, config: Config
) -> LayoutState:
    """The state of one GPU, from comparing it as it is now with what its value made."""
    gpu, name = card.gpu, card.name
    if result and result.failure:
        return LayoutState(failure=result.failure)
    if card.problem:
        return LayoutState(waiting_for=f"{name} to answer ({card.problem})")
    if result is None or intent.is_changing(gpu.uuid):
        return LayoutState(waiting_for=f"the re-partition of {name}")
    if gpu.uuid in intent.changes:
        return LayoutState(failure=f"a re-partition of {name} is unfinished; {RETRY}")
    if result.text != text:
        return LayoutState(
            failure=f'{name} had another index, and was given "{result.text}"; {RETRY}'
        )
    layout = gpu.layout
    if card.closed or intent.is_drained(gpu.uuid) or gpu.uuid in config.ignored_gpu_ids:
        layout = intent.applied_layout(gpu.uuid)
    elif card.outdated or restore.judge(card, intent, config):
        return LayoutState(waiting_for=f"the layout of {name} to be read or restored")
    if not _has_same_devices(layout, result.layout):
        return LayoutState(failure=f"{name} has since been changed to {describe(layout)}; {RETRY}")
    return LayoutState()


def _has_same_devices(one: Layout, other: Layout) -> bool:
    if one is None or other is None:
        return one is other
    return device_counts(one) == device_counts(other)


def together(states: Collection[LayoutState]) -> LayoutState:
    """The node's state. Any GPU's failure is the node's, even while another GPU waits."""
    failures = dict.fromkeys(each.failure for each in states if each.failure)
    if failures:
        return LayoutState(failure="; ".join(failures))
    return LayoutState(
        waiting_for="; ".join(each.waiting_for for each in states if each.waiting_for)
    )


def report(wanted: Wanted, state: LayoutState) -> dict[str, str | None]:
    """The keys that the plugin writes. None removes one."""
    if not wanted:
        return dict.fromkeys((STATE_KEY, STATE_FOR_KEY, WAITING_KEY))
    value = "pending" if state.waiting_for else "applied"
    if state.failure:
        value = f"failed: {one_line(state.failure)}"
    values = [
        text if key == LAYOUT_KEY else f"{key.removeprefix(f'{LAYOUT_KEY}.')}={text}"
        for key, text in sorted(wanted.items())
    ]
    return {
        STATE_KEY: value,
        STATE_FOR_KEY: " ".join(values),
        WAITING_KEY: one_line(state.waiting_for) or None,
    }


def without_job_names(state: LayoutState) -> LayoutState:
    """The state with only the id of any allocation in it, as every team can read the meta."""
    if subject := _allocation_in(state.failure):
        failure = f"{subject} is in the way, see `nomad-gpu history` on the node; {RETRY}"
        state = replace(state, failure=failure)
    if subject := _allocation_in(state.waiting_for):
        state = replace(state, waiting_for=f"{subject} to move or end")
    return state


def _allocation_in(text: str) -> str:
    """The first allocation that a text names, without its job. Nothing if it names none."""
    if found := _ALLOCATION.search(text):
        return f"allocation {found[1]}"
    return "something" if len(text) >= _LONGEST_TEXT else ""  # it may have been cut within a name


def asks_for_retry(meta: Mapping[str, str]) -> bool:
    """Whether an operator has set the state to pending. Ours always says what it waits for."""
    return meta.get(STATE_KEY) == "pending" and not meta.get(WAITING_KEY)


def one_line(text: str) -> str:
    return printable("; ".join(text.splitlines()))[:_LONGEST_TEXT]
