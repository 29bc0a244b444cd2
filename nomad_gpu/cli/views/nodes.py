"""Shows the fleet with a row for each node, as `nodes` and `top --cluster` do."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich.text import Text

from nomad_gpu.cli.views.idle import idle_jobs, idlers_as_json
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.cluster.devices import OfferedDevice
from nomad_gpu.cluster.fleet import room
from nomad_gpu.cluster.fleet.room import LargestFit
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.core.offers.status import Status
from nomad_gpu.text import plural

LEGEND = "[ ] is a GPU:  # used  + part used  . free  z idle  x out  X out, and used"
_MOST_JOBS = 4


def nodes_table(nodes: Sequence[Node]) -> Iterator[Text]:
    rows, has_idle = [], any(node.idlers for node in nodes)
    for node in nodes:
        used, free = room.used_and_free(node)
        models = Counter(_short(card.gpu.name) for card in _usable(node))
        layouts = [f"{count} x {name}" for name, count in _layouts(node).items() if name != "off"]
        cells = {
            "NODE": node.name,
            "GPUS": ", ".join(f"{count} x {name}" for name, count in models.items()) or "-",
            "DRIVER": _driver(node) or "-",
            "PLUGIN": node.plugin or "?",
            "REMOTE": "yes" if node.has_opted_in else "no",
            "LAYOUTS": "; ".join(layouts) or "-",
            "USED": _amounts(used),
            "FREE": _amounts(free),
            "LARGEST FIT": _fit(room.largest_fit(node)),
            **({"IDLE": idle_jobs([node]) or "-"} if has_idle else {}),
            "TROUBLE": "; ".join(troubles(node)),
        }
        rows.append(Row(cells, _style(node)))
    to_spill = ["LAYOUTS", "REMOTE", "DRIVER", "PLUGIN", "LARGEST FIT", "GPUS"]
    return table(rows, ["IDLE", *to_spill] if has_idle else to_spill)


def top_table(nodes: Sequence[Node], with_jobs: bool) -> Iterator[Text]:
    rows = []
    for node in nodes:
        used, free = room.used_and_free(node)
        cells = {
            "NODE": node.name,
            "GPUS": "".join(_marks(card, node) for card in _usable(node)),
            "USED": _amounts(used),
            "FREE": _amounts(free),
        }
        if with_jobs:
            cells["JOBS"] = _jobs(node)
        rows.append(Row(cells | {"TROUBLE": "; ".join(troubles(node))}, _style(node)))
    to_spill = ["USED", "FREE", "GPUS"]
    return table(rows, ["JOBS", *to_spill] if with_jobs else to_spill)


def totals(nodes: Sequence[Node]) -> str:
    cards = [card for node in nodes for card in _usable(node)]
    in_use = sum(any(device.holders for device in card.devices) for card in cards)
    text = f"{plural(len(nodes), 'node')}, {plural(len(cards), 'GPU')}, {in_use} in use"
    if idle := sum(len(node.idlers) for node in nodes):
        text += f", {idle} idle (z)"
    if down := sum(node.status != "ready" for node in nodes):
        text += f", {plural(down, 'node')} down"
    counts = Counter(card.gpu.status for card in cards if card.gpu.trouble)
    return ", ".join([text, *(f"{counts[status]} {status}" for status in Status if counts[status])])


def troubles(node: Node) -> list[str]:
    """All that keeps work off the node. GPUs that have the same reason are named together."""
    found = [f"the node {node.closed}"] if node.closed else []
    if not node.device_groups:
        found.append("it offers no device")
    by_reason = defaultdict(list)
    for card, trouble in node.troubles:
        by_reason[trouble.reason].append(card.name)
    return found + [f"GPU {', '.join(names)}: {reason}" for reason, names in by_reason.items()]


def is_faulty(node: Node) -> bool:
    return any(card.gpu.status.is_fault for card in node.cards)


def node_as_json(node: Node) -> dict[str, object]:
    """What names a node, in every command's JSON."""
    return {"name": node.name, "id": node.id}


def row_as_json(node: Node) -> dict[str, object]:
    (used, free), fit = room.used_and_free(node), room.largest_fit(node)
    return node_as_json(node) | {
        "node_pool": node.attributes["node.pool"],
        "datacenter": node.attributes["node.datacenter"],
        "status": node.status,
        "takes_work": not node.closed,
        "models": Counter(card.gpu.name for card in _usable(node)),
        "driver": _driver(node) or None,
        "plugin": node.plugin or None,
        "remote_control": node.has_opted_in,
        "layouts": _layouts(node),
        "used": {unit: used[unit] for unit in room.UNITS},
        "free": {unit: free[unit] for unit in room.UNITS},
        "largest_fit": fit
        and {"device": fit.group.full_name, "count": fit.count, "memory_mib": fit.memory_mib},
        "idle": idlers_as_json(node),
        "faulty": is_faulty(node),
        "trouble": troubles(node),
    }


def _usable(node: Node) -> list[Card]:
    return [card for card in node.cards if card.gpu.status is not Status.IGNORED]


def _layouts(node: Node) -> Counter[str]:
    return Counter(card.gpu.layout for card in _usable(node))


def _driver(node: Node) -> str:
    return ", ".join(sorted({group.text("driver_version") for group in node.device_groups} - {""}))


def _style(node: Node) -> str:
    return "red" if is_faulty(node) else "yellow"


def _short(model: str) -> str:
    return re.sub(r"^(NVIDIA|Tesla) ", "", model)


def _amounts(by_unit: Counter[str]) -> str:
    words = {
        room.GPUS: plural(by_unit[room.GPUS], "GPU"),
        room.INSTANCES: f"{by_unit[room.INSTANCES]} MIG",
        room.REPLICAS: plural(by_unit[room.REPLICAS], "replica"),
        room.MEMORY_MIB: _gib(by_unit[room.MEMORY_MIB]),
    }
    return " + ".join(words[unit] for unit in room.UNITS if by_unit[unit]) or "-"


def _gib(mib: int) -> str:
    return f"{round(mib / 1024, 1):g} GiB"


def _fit(fit: LargestFit | None) -> str:
    if fit is None:
        return "none"
    unit = room.unit_of(fit.group)
    if unit == room.INSTANCES:
        return fit.group.profile
    if unit == room.MEMORY_MIB:
        return f"a {_gib(fit.memory_mib)} share"
    each = _gib(fit.memory_mib // fit.count)
    return f"{fit.count} x {each}" if unit == room.GPUS else f"{fit.count} x {each} share"


def _marks(card: Card, node: Node) -> str:
    return f"[{''.join(_mark(device, node) for device in card.devices)}]"


def _mark(device: OfferedDevice, node: Node) -> str:
    held = sum(device_id.holder is not None for device_id in device.ids)
    if device.unavailable or node.closed:
        return "X" if held else "x"
    if not held:
        return "."
    if node.idlers and all(node.idle_since(each, device.uuid) for each in device.holders):
        return "z"
    return "#" if held == len(device.ids) else "+"


def _jobs(node: Node) -> str:
    """The jobs with the most allocations here. Those with an idle one come first, and say so."""
    idle_devices = Counter(each.allocation.id for each in node.idlers)
    counts: Counter[tuple[str, str]] = Counter()
    for each in node.allocations:
        state = ""
        if idle_devices[each.id]:
            has_more = idle_devices[each.id] < len(each.grants_by_device)
            state = "partly idle" if has_more else "idle"
        counts[each.job, state] += 1
    names = []
    for job, state in sorted(counts, key=lambda key: (not key[1], -counts[key]))[:_MOST_JOBS]:
        note = state if counts[job, state] == 1 else f"{counts[job, state]} {state}".strip()
        names.append(f"{job} ({note})" if note else job)
    if len(counts) > _MOST_JOBS:
        names.append(f"{len(counts) - _MOST_JOBS} more")
    return ", ".join(names) or "-"
