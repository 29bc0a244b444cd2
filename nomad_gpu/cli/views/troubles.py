"""Shows the fleet's GPUs that are faulty or out of service, as `health --cluster` does."""

import time
from collections.abc import Iterator, Sequence

from rich.text import Text

from nomad_gpu.cli.views.aiming import aimed
from nomad_gpu.cli.views.plan import allocation_as_json
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.cluster.node import Node
from nomad_gpu.text import age, timestamp


def troubles_table(nodes: Sequence[Node]) -> Iterator[Text]:
    """The faulty GPUs come first."""
    faulty, others, now = [], [], time.time()
    for node in nodes:
        for card, trouble in node.troubles:
            cells = {
                "NODE": node.name,
                "GPU": card.name,
                "STATUS": str(card.gpu.status),
                "AGE": age(now - trouble.since) if trouble.since else "?",
                "JOBS": ", ".join(map(str, node.jobs_in_trouble(card))) or "-",
                "REMEDY": aimed(trouble.remedy, node) or "-",
                "REASON": trouble.reason,
            }
            if card.gpu.status.is_fault:
                faulty.append(Row(cells, "red"))
            else:
                others.append(Row(cells, "yellow"))
    return table(faulty + others, to_spill=["REMEDY", "JOBS"])


def troubles_as_json(node: Node) -> Iterator[dict[str, object]]:
    for card, trouble in node.troubles:
        gpu = card.gpu
        yield {
            "node": node.name,
            "node_id": node.id,
            "index": gpu.index,
            "uuid": gpu.uuid or None,
            "pci_bus_id": gpu.pci_bus_id or None,
            "name": gpu.name,
            "status": gpu.status.value,
            "faulty": gpu.status.is_fault,
            "reason": trouble.reason,
            "since": timestamp(trouble.since) if trouble.since else None,
            "remedy": aimed(trouble.remedy, node) or None,
            "devices": trouble.devices,
            "allocations": list(map(allocation_as_json, node.jobs_in_trouble(card))),
        }
