"""Draws a node's GPUs in 80 columns or more. Colour only repeats what the text says."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator

from rich.text import Text

from nomad_gpu.cli.views import slices
from nomad_gpu.cli.views.idle import idle_mark
from nomad_gpu.cli.views.output import wrapped
from nomad_gpu.cli.views.table import side_by_side
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.offers.inventory import Offer
from nomad_gpu.core.offers.reservation import docker_string, keeps_its_index
from nomad_gpu.core.offers.status import Status, status_of
from nomad_gpu.core.readings import in_brief, xids_in_brief
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import EXCLUSIVE, share_mode_in
from nomad_gpu.core.usage.activity import holder_key
from nomad_gpu.model import Device, Gpu, Readings
from nomad_gpu.text import plural, printable, size
from nomad_gpu.workflows.overview import Overview

_STYLES = {
    Status.HEALTHY: "green",
    Status.FAULTY: "bold red",
    Status.UNKNOWN: "bold red",
    Status.IGNORED: "dim",
}
_MARGIN = 16  # the columns beside a GPU's slices


def status_text(status: Status) -> Text:
    return Text(str(status), _STYLES.get(status, "yellow"))


class GpuView:
    """One overview of a node, arranged by device and drawn as lines of text."""

    def __init__(self, now: Overview) -> None:
        self.now = now
        self._columns = max(shutil.get_terminal_size().columns, 80)
        self._width = (self._columns - _MARGIN) // 8 * 8  # of a GPU's slices
        self.offers: dict[str, list[Offer]] = defaultdict(list)  # by device, as is the next
        self.usages: dict[str, list[Usage]] = defaultdict(list)
        for offer in now.inventory.offers.values():
            self.offers[offer.device.uuid].append(offer)
        for usage in now.usages or ():
            self.usages[usage.device.uuid].append(usage)

    def status(self, card: KnownGpu) -> Status:
        return status_of(card, self.now.observed, self.now.intent, self.now.inventory)

    def readings(self, device: Device) -> Readings:
        return self.now.readings.get(device.uuid, Readings())

    def full(self, with_ids: bool, with_details: bool = True) -> Iterator[Text]:
        """Every GPU, with its slices, its memory, and a line for each allocation."""
        for card in self.now.observed.cards:
            gpu = card.gpu
            title = f"{'Gone' if card.unlisted else card.name}  {Device(gpu).name}  "
            figures = "".join(f"  {each}" for each in self._figures(gpu))
            yield Text.assemble((title, "bold"), status_text(self.status(card)), figures)
            if card.unlisted:  # its Docker strings may be another GPU's now
                yield from self._reasons(gpu)
                yield Text(f"  {gpu.uuid}, which was GPU {gpu.index}")
                continue
            if gpu.mig_enabled:
                yield Text.assemble("  ", self._row(gpu, self._profile))
            if gpu.devices:
                yield Text.assemble("  ", self._row(gpu, self._bar), self._load(gpu))
            if gpu.mig_enabled and any(map(self._busy, gpu.devices)):
                yield Text.assemble("  ", self._row(gpu, self._busy_cell), " busy")
            if with_details:
                yield from self._details(gpu)
            yield from self._reasons(gpu)
            if with_ids and gpu.mig_enabled:
                yield Text(f"  {'MIG on':<34}{gpu.uuid}")
            for device in gpu.devices:
                if with_ids:
                    yield self._identity(device)
                prefix = "    " if with_ids else f"  {device.selector:<5}"
                yield from (Text.assemble(prefix, line) for line in self._holders(device))

    def compact(self, with_bars: bool) -> Iterator[Text]:
        """A line for each GPU with the jobs' names in its slices, and why it is out of service."""
        for card in self.now.observed.cards:
            gpu = card.gpu
            head = Text.assemble(
                ("Gone   " if card.unlisted else f"GPU {gpu.index:<2} ", "bold"),
                status_text(self.status(card)),
            )
            head.align("left", _MARGIN)
            yield head + self._row(gpu, self._job_names)
            if with_bars:
                figures = " ".join(self._figures(gpu)).ljust(_MARGIN)
                yield Text(figures) + self._row(gpu, self._bar_with_load)
            yield from self._reasons(gpu)

    def _figures(self, gpu: Gpu) -> Iterator[str]:
        """The GPU's temperature and power, as far as they were read."""
        now = self.readings(gpu.devices[0]) if gpu.devices else Readings()
        if now.temperature_c is not None:
            yield f"{now.temperature_c} C"
        if now.power_w is not None:
            if gpu.power_limit_w:
                yield f"{now.power_w}/{gpu.power_limit_w} W"
            else:
                yield f"{now.power_w} W"

    def _busy(self, device: Device) -> str:
        """Such as `90%`, or nothing if it is not known."""
        percent = self.readings(device).busy_percent
        return "" if percent is None else f"{percent}%"

    def _load(self, gpu: Gpu) -> str:
        busy = "" if gpu.mig_enabled else self._busy(gpu.devices[0])
        return busy and f" {busy:>4} busy"

    def _details(self, gpu: Gpu) -> Iterator[Text]:
        """The readings that have no place of their own: the card's, and each busy instance's."""
        if not gpu.devices:
            return
        first = self.readings(gpu.devices[0])
        of_card = [] if gpu.mig_enabled else in_brief(first, of_card=False)
        of_card += in_brief(first, of_card=True)
        if xids := self.now.observed.xid_counts.get(gpu.uuid):
            of_card.append(f"Xid {xids_in_brief(xids)}")
        lines = side_by_side(of_card, self._columns - 2, gap=2)
        for device in gpu.devices if gpu.mig_enabled else ():
            if own := in_brief(self.readings(device), of_card=False):
                lines += side_by_side([f"{device.selector:<3}", *own], self._columns - 2, gap=2)
        yield from (Text(f"  {line}", "dim") for line in lines)

    def idle_since(self, usage: Usage) -> int | None:
        return self.now.observed.idle.get(holder_key(usage.allocation.id, usage.device.uuid))

    def busy_percent(self, usage: Usage) -> int | None:
        return self.now.busy.get((usage.allocation.id, usage.device.uuid))

    def _reasons(self, gpu: Gpu) -> Iterator[Text]:
        selectors_by_reason = defaultdict(list)
        for device in gpu.devices:
            if (offers := self.offers[device.uuid]) and offers[0].out_of_service:
                selectors_by_reason[offers[0].out_of_service].append(device.selector)
        for out, selectors in selectors_by_reason.items():
            which = ""
            if len(selectors) < len(gpu.devices):
                which = f" ({', '.join(selectors)})"
            for line in wrapped(f"Out of service{which}: {out.reason}", 2, 2):
                yield Text(line, "yellow" if out.is_routine else "red")
        if not selectors_by_reason:  # as with on_fault = "report"
            for fault in self.now.observed.health.of(gpu):
                yield from (Text(line, "red") for line in wrapped(f"Fault: {fault}", 2, 2))

    def _identity(self, device: Device) -> Text:
        observed, intent = self.now.observed, self.now.intent
        name = device.selector  # its Docker string would only repeat the UUID that ends the line
        if keeps_its_index(device, observed, intent):
            name = docker_string([device], observed, intent)
        kind = f"{name:<10} {device.profile or 'whole'}"
        memory = f"{device.memory_mib or '?'} MiB"
        return Text(f"  {kind} {memory:>{max(31 - len(kind), 0)}}  {device.uuid}")

    def _holders(self, device: Device) -> Iterator[Text]:
        offers, usages = self.offers[device.uuid], self.usages[device.uuid]
        if not offers and device.mig:
            yield Text("ignored", "dim")
        if offers and offers[0].share_mode.type != EXCLUSIVE:
            yield self._shares(offers, usages)
        for usage in usages:
            name = Text(printable(str(usage.allocation)), "cyan")
            use = self._memory_use(device, usage) + self._activity(usage)
            room = self._columns - 7 - len(use)
            if len(name) > room:  # keep the allocation's id, which is at the end
                name = Text.assemble(name[: room - 14], "...", name[-11:])
            yield name + use

    def _activity(self, usage: Usage) -> Text:
        percent = self.busy_percent(usage)
        if (since := self.idle_since(usage)) and not percent:
            return Text(f"  {idle_mark(since)}", "bold yellow")
        return Text("" if percent is None else f"  {percent}% busy")

    def _shares(self, offers: list[Offer], usages: list[Usage]) -> Text:
        """How a device is shared and, if the allocations are known, how much of it is free."""
        line = f"shared as {offers[0].share_mode}"
        if self.now.usages is not None:
            held = {id_ for usage in usages for id_ in usage.ids}
            free = [offer for offer in offers if not offer.out_of_service and offer.id not in held]
            line += f": {len(free)} of {len(offers)} free"
        return Text(line)

    def _memory_use(self, device: Device, usage: Usage) -> Text:
        """What an allocation uses of its budget or, if it has none, of the whole device."""
        if usage.budget_mib is None:
            used = self.readings(device).memory_used_mib
            return Text("" if used is None else f"  {used}/{device.memory_mib} MiB")
        if share_mode_in(usage.ids[0]).unit_mib:
            part = size(usage.budget_mib)
        else:
            part = plural(len(usage.ids), "replica")
        use = Text(f"  {part}  {usage.used_mib}/{usage.budget_mib} MiB")
        if usage.over:
            use.append(" OVER", "bold red")
        return use

    def _row(self, gpu: Gpu, cell: Callable[[Device, int], Text]) -> Text:
        """A GPU's devices side by side and to scale, each filled in by `cell`."""
        row = Text()
        for device, left, right in slices.spans(gpu, self._width):
            room = max(right - left - 2, 0)
            inside = cell(device, room)
            inside.align("center", room)
            row += Text.assemble(" " * (left - len(row)), "[", inside, "]")
        return (
            row if gpu.devices else Text(f"[{'MIG is on, with no instances':^{self._width - 2}}]")
        )

    def _profile(self, device: Device, room: int) -> Text:
        name = device.profile or "?"
        return Text(name if len(name) <= room else name.partition(".")[0])

    def _job_names(self, device: Device, room: int) -> Text:
        usages = self.usages[device.uuid]
        if usages:
            idle = [f"z:{each.allocation.job}" for each in usages if self.idle_since(each)]
            others = [each.allocation.job for each in usages if not self.idle_since(each)]
            style = "yellow" if idle else "cyan"
            if any(usage.over for usage in usages):
                style = "bold red"
            return Text(printable(" ".join(idle + others)), style)
        label = self._profile(device, room) if device.mig else Text(device.name)
        return Text(label.plain, "dim")

    def _busy_cell(self, device: Device, room: int) -> Text:
        return Text(self._busy(device) or "?")

    def _bar_with_load(self, device: Device, room: int) -> Text:
        busy = self._busy(device)
        if not busy or len(busy) >= room:
            return self._bar(device, room)
        return self._bar(device, room - len(busy)) + Text(busy)

    def _bar(self, device: Device, room: int) -> Text:
        used = self.readings(device).memory_used_mib
        if used is None or not device.memory_mib:
            return Text("not read" if room > 8 else "?", "dim")
        filled = min(round(room * used / device.memory_mib), room)
        style = "red" if used > 0.95 * device.memory_mib else "green"
        return Text.assemble(("#" * filled, style), ("." * (room - filled), "dim"))
