"""Draws a node's GPUs in 80 columns or more. Colour only repeats what the text says."""

import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

from rich.text import Text

from nomad_gpu.cli.views.output import prose
from nomad_gpu.cli.views.table import side_by_side
from nomad_gpu.cluster.devices import DeviceHolder
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.readings import in_brief, xids_in_brief
from nomad_gpu.core.sharing.modes import share_mode_in
from nomad_gpu.model import Readings
from nomad_gpu.text import age, gib, plural, printable, size
from nomad_gpu.workflows.reports.gpus import DeviceReport, GpuReport, NodeGpus

_STYLES = {
    Status.HEALTHY: "green",
    Status.FAULTY: "bold red",
    Status.UNKNOWN: "bold red",
    Status.IGNORED: "dim",
}
_MARGIN = 16  # the columns beside a GPU's slices


def node_lines(node: NodeGpus) -> Iterator[Text]:
    """Another node's GPUs, under its name."""
    title = printable(f"{node.name} ({node.id[:8]})")
    yield Text.assemble((title, "bold underline"), printable(f"  plugin {node.plugin or '?'}"))
    if node.closed:
        yield from prose(f"The node {node.closed}.", "yellow")
    if not node.gpus:
        yield Text("It offers no device.")
    has_readings = any(each.now != Readings() for gpu in node.gpus for each in gpu.devices)
    yield from full(node.gpus, with_ids=True, with_bars=has_readings)


def full(
    gpus: Sequence[GpuReport], with_ids: bool, with_details: bool = True, with_bars: bool = True
) -> Iterator[Text]:
    """Every GPU, with its slices, its memory, and a line for each allocation."""
    for gpu in gpus:
        title = printable(f"{_title(gpu)}  {gpu.name}  ")
        yield Text.assemble((title, "bold"), _status(gpu), *(f"  {f}" for f in _figures(gpu)))
        if gpu.listed is False:  # its Docker strings may be another GPU's now
            yield from _reasons(gpu)
            yield Text(f"  {gpu.uuid}, which was GPU {gpu.index}")
            continue
        if gpu.mig:
            yield Text.assemble("  ", _row(gpu, _profile))
        is_busy = any(map(_busy, gpu.devices))
        if gpu.devices and with_bars:
            load = f" {_busy(gpu.devices[0]):>4} busy" if is_busy and not gpu.mig else ""
            yield Text.assemble("  ", _row(gpu, _bar), load)
        if gpu.mig and is_busy:
            yield Text.assemble("  ", _row(gpu, lambda each, _: Text(_busy(each) or "?")), " busy")
        if gpu.devices and with_details:
            yield from _details(gpu)
        yield from _reasons(gpu)
        if with_ids and gpu.mig and gpu.uuid:
            yield Text(printable(f"  {'MIG on':<34}{gpu.uuid}"))
        for device in gpu.devices:
            if with_ids:
                yield _identity(device)
            prefix = "    " if with_ids else f"  {device.selector:<5}"
            yield from (Text.assemble(prefix, line) for line in _holders(device))


def compact(gpus: Sequence[GpuReport], with_bars: bool) -> Iterator[Text]:
    """A line for each GPU with the jobs' names in its slices, and why it takes no new work."""
    for gpu in gpus:
        head = Text.assemble((f"{_title(gpu):<7}", "bold"), _status(gpu))
        head.align("left", _MARGIN)
        yield head + _row(gpu, _job_names)
        if with_bars:
            yield Text(" ".join(_figures(gpu)).ljust(_MARGIN)) + _row(gpu, _bar_with_load)
        yield from _reasons(gpu)


def _columns() -> int:
    return max(shutil.get_terminal_size().columns, 80)


def _title(gpu: GpuReport) -> str:
    name = gpu.uuid or gpu.pci_bus_id if gpu.index is None else gpu.index
    return "Gone" if gpu.listed is False else f"GPU {name}"


def _status(gpu: GpuReport) -> Text:
    return Text(str(gpu.status), _STYLES.get(gpu.status, "yellow"))


def _figures(gpu: GpuReport) -> Iterator[str]:
    """The GPU's temperature and power, as far as they were read."""
    now = gpu.devices[0].now if gpu.devices else Readings()
    if now.temperature_c is not None:
        yield f"{now.temperature_c} C"
    if now.power_w is not None:
        yield f"{now.power_w}/{gpu.power_limit_w} W" if gpu.power_limit_w else f"{now.power_w} W"


def _busy(device: DeviceReport) -> str:
    """How busy a device is, such as `90%`, or nothing if that is not known."""
    percent = device.now.busy_percent
    return "" if percent is None else f"{percent}%"


def _details(gpu: GpuReport) -> Iterator[Text]:
    """The readings that have no place of their own: the card's, and each busy instance's."""
    first = gpu.devices[0].now
    of_card = ([] if gpu.mig else in_brief(first, of_card=False)) + in_brief(first, of_card=True)
    if gpu.xids:
        of_card.append(f"Xid {xids_in_brief(gpu.xids)}")
    lines = side_by_side(of_card, _columns() - 2, gap=2)
    for device in gpu.devices if gpu.mig else ():
        if own := in_brief(device.now, of_card=False):
            lines += side_by_side([f"{device.selector:<3}", *own], _columns() - 2, gap=2)
    return (Text(f"  {printable(line)}", "dim") for line in lines)


def _reasons(gpu: GpuReport) -> Iterator[Text]:
    """Why all or some of a GPU takes no new work, and any fault that leaves it in service."""
    in_trouble, selectors = gpu.trouble.devices if gpu.trouble else (), defaultdict(list)
    spare = []
    for device in gpu.devices:
        if device.unavailable and device.counts.spare and not device.counts.set_aside:
            spare.append(device.selector)
        elif device.unavailable:
            selectors[device.unavailable, device.uuid in in_trouble].append(device.selector)
    for (reason, is_out), some in selectors.items():
        which = f" ({', '.join(some)})" if len(some) < len(gpu.devices) else ""
        label, style = ("Out of service", "red") if is_out else ("No new work for now", "yellow")
        yield from prose(f"{label}{which}: {reason}", style, 2)
    if spare:
        yield from prose(f"Spare ({', '.join(spare)}): for jobs that have a label", "dim", 2)
    if gpu.activity and not selectors:
        yield from prose(f"At present: {gpu.activity}", "yellow", 2)
    if gpu.trouble and gpu.trouble.reason != "; ".join(why for why, out in selectors if out):
        yield from prose(gpu.trouble.reason, "red", 2)


def _identity(device: DeviceReport) -> Text:
    name = device.docker_device
    if name is None or device.uuid in name:  # that would only repeat the UUID that ends the line
        name = device.selector
    kind, memory = f"{name:<10} {device.mig_profile or 'whole'}", f"{device.memory_mib or '?'} MiB"
    return Text(printable(f"  {kind} {memory:>{max(31 - len(kind), 0)}}  {device.uuid}"))


def _holders(device: DeviceReport) -> Iterator[Text]:
    if device.ignored and device.mig_profile:
        yield Text("ignored", "dim")
    is_seen = device.allocations is not None and not device.counts.unknown
    if device.shared_as:
        yield Text(f"shared as {device.shared_as}{_free_part(device) if is_seen else ''}")
    if device.counts.unknown:
        yield Text("another team may hold it", "dim")
    for holder in device.allocations or ():
        yield from _holder_lines(device, holder)
    if types := _sized_types(device, [each.id for each in device.sized if not each.held]):
        is_spare = device.counts.spare == sum(not each.held for each in device.sized)
        yield from prose(
            f"{'spare, and ' if is_spare and is_seen else ''}offered as {types}", "dim"
        )


def _holder_lines(device: DeviceReport, holder: DeviceHolder) -> Iterator[Text]:
    """An allocation and its use, with its sized types beside its name if they fit, or under it."""
    name, use = Text(printable(str(holder)), "cyan"), _memory_use(device, holder)
    if holder.idle_since and not holder.busy_percent:
        use.append(f"  IDLE {age(time.time() - holder.idle_since)}", "bold yellow")
    elif holder.busy_percent is not None:
        use.append(f"  {holder.busy_percent}% busy")
    room = max(_columns() - 7 - len(use), 24)
    if len(name) > room:  # keep the allocation's id, which is at the end
        name = Text.assemble(name[: room - 14], "...", name[-11:])
    types = _sized_types(device, holder.device_ids)
    beside = Text(printable(f"  {types}" if types else ""))
    if types and name.cell_len + beside.cell_len > room:
        yield from (name + use, beside)
    else:
        yield name + beside + use


def _free_part(device: DeviceReport) -> str:
    if device.sized and (memory := device.memory):
        return f": {gib(memory.free)} free and {gib(memory.spare)} spare, of {gib(memory.total)}"
    return f": {device.counts.free} of {device.ids} free"


def _sized_types(device: DeviceReport, ids: Collection[str]) -> str:
    """The sized and labelled types of those ids, such as `2 x 10GB, 4GB@web`."""
    counts = Counter(each.type for each in device.sized if each.id in ids)
    return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())


def _memory_use(device: DeviceReport, holder: DeviceHolder) -> Text:
    """What an allocation uses of its budget or, if it has none, of the whole device."""
    if holder.budget_mib is None:
        used = device.now.memory_used_mib
        return Text("" if used is None or device.shared_as else f"  {used}/{device.memory_mib} MiB")
    part = f"  {plural(len(holder.device_ids), 'replica')}"
    if share_mode_in(holder.device_ids[0]).unit_mib:
        part = "" if _sized_types(device, holder.device_ids) else f"  {size(holder.budget_mib)}"
    use = f"{part}  {holder.used_mib}/{holder.budget_mib} MiB"
    return Text.assemble(use, (" OVER" if holder.is_over_budget else "", "bold red"))


def _row(gpu: GpuReport, cell: Callable[[DeviceReport, int], Text]) -> Text:
    """A GPU's devices side by side and to scale, each filled in by `cell`."""
    row, width = Text(), (_columns() - _MARGIN) // 8 * 8
    for device in sorted(gpu.devices, key=lambda device: device.span):
        left, right = (int(width * end + 0.01) for end in device.span)
        room = max(right - left - 2, 0)
        inside = cell(device, room)
        inside.align("center", room)
        row += Text.assemble(" " * (left - len(row)), "[", inside, "]")
    return row if gpu.devices else Text(f"[{'MIG is on, with no instances':^{width - 2}}]")


def _profile(device: DeviceReport, room: int) -> Text:
    name = printable(device.mig_profile or "?")
    return Text(name if len(name) <= room else name.partition(".")[0])


def _job_names(device: DeviceReport, room: int) -> Text:
    if not device.allocations and device.sized:
        types = _sized_types(device, [each.id for each in device.sized])
        return Text(printable(f"for {types}"), "dim")
    if not device.allocations:
        return Text(_profile(device, room).plain if device.mig_profile else device.name, "dim")
    holders = sorted(device.allocations, key=lambda each: not each.idle)
    style = "yellow" if holders[0].idle else "cyan"
    if any(each.is_over_budget for each in holders):
        style = "bold red"
    return Text(printable(" ".join(f"z:{h.job}" if h.idle else h.job for h in holders)), style)


def _bar_with_load(device: DeviceReport, room: int) -> Text:
    busy = _busy(device)
    return _bar(device, room - len(busy)) + Text(busy) if len(busy) < room else _bar(device, room)


def _bar(device: DeviceReport, room: int) -> Text:
    used = device.now.memory_used_mib
    if used is None:
        return Text("not read" if room > 8 else "?", "dim")
    if not device.memory_mib:
        return Text(f"{used} MiB used" if room > 14 else f"{used}M", "dim")
    filled = min(round(room * used / device.memory_mib), room)
    style = "red" if used > 0.95 * device.memory_mib else "green"
    return Text.assemble(("#" * filled, style), ("." * (room - filled), "dim"))
