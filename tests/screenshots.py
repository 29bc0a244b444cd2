"""Takes the README's picture of `nomad-gpu ui`, under real Nomad on simulated GPUs.

With --into FOLDER it instead takes many: of an empty cluster, of one node and of two, and of 50 and
1,000 copies of those. Each is for a desk, a phone and a wall, light and dark.
"""

import argparse
import itertools
from pathlib import Path

from playwright.sync_api import expect
from support.browser import NARROW, WIDE, chromium, open_page, served
from support.cluster import TestCluster, device, granted, job, place_of, quick
from support.many_nodes import many_nodes, node_and_allocations
from support.on_demand import batch, on_node, sized
from support.processes import REPOSITORY

from nomad_gpu.sim.nomad.binary import find_nomad

_CONFIG = {"remote_control": True, "idle_after": "1m"}
_WALL = {"width": 2560, "height": 1440}
_TEAMS = {"research": {"gpu_weight": "2"}, "inference": {}, "students": {"gpu_limit": "0.75"}}


def fill(cluster):
    """Gives three teams work on two nodes, of which a notebook is idle. Returns the nodes."""
    for name, meta in _TEAMS.items():
        cluster.api.write(f"/v1/namespace/{name}", {"Name": name, "Meta": meta})
    big = cluster.node(*["h100"] * 8, mig_on_demand=[{}], **_CONFIG)
    small = cluster.node(*["l40s"] * 4, share=[{"memory_unit": "1GiB"}], **_CONFIG)
    on_big, serving = {"Constraints": on_node(big)}, {"group": quick(), "Namespace": "inference"}

    specs = [
        batch("pretrain", sized("gpu@pretrain", count=3), Namespace="research", **on_big),
        batch("finetune", sized("40GB@finetune"), 2, Namespace="research", **on_big),
        job("chat-api", sized("40GB@chat"), 2, **serving, **on_big),
        job("embeddings", sized("20GB@embed"), 2, **serving, **on_big),
        batch("notebook", sized("10GB@notebook"), 2, Namespace="students", **on_big),
        batch("homework", sized("10GB@homework"), 2, Namespace="students", **on_big),
        job("speech", device(name="nvidia/gpu-memory", count=16), 2, **serving),
        job("ranker", device(name="nvidia/gpu-memory", count=10), 2, **serving),
        batch("evals", device(name="nvidia/gpu-memory", count=24), Namespace="research"),
    ]
    for spec in specs:
        cluster.submit(spec)
    for spec in specs:
        for allocation in cluster.running(spec["ID"], spec["TaskGroups"][0]["Count"], seconds=240):
            if spec["ID"] != "notebook":
                keep_busy(cluster, allocation, big if spec.get("Constraints") else small)
    return big, small


def add_trouble(cluster, big):
    """Has the last free GPU fail, and more jobs than fit wait."""
    cards = enumerate(big.gpus.read().cards)
    big.gpus.xid(max(index for index, card in cards if not (card.processes or card.mig)), 119)
    on_big = {"Constraints": on_node(big)}
    cluster.submit(batch("distill", sized("gpu@distill", count=2), Namespace="research", **on_big))
    sweep = batch("sweep", sized("40GB@sweep"), Namespace="students", **on_big)
    cluster.submit(sweep | {"ParameterizedJob": {"Payload": "forbidden"}})
    for _ in range(12):
        cluster.api.write("/v1/job/sweep/dispatch", {}, namespace="students")


def keep_busy(cluster, allocation, node):
    pid = int(cluster.environment(allocation)["PID"])
    for uuid in {each.partition("::")[0] for each in granted(allocation)}:
        index, slot = place_of(node.gpus, uuid)
        node.gpus.start_process(index, pid, 4000, slot)
    node.gpus.set_load(pid, gpu=20 if "::" in granted(allocation)[0] else 85)


def take(browser, url, ready, folder, name):
    for viewport, scheme in itertools.product((WIDE, NARROW, _WALL), ("light", "dark")):
        page = open_page(browser, url, viewport, color_scheme=scheme)
        expect(page.locator(ready).first).to_be_visible()
        page.screenshot(path=folder / f"{name}-{viewport['width']}-{scheme}.png")
        page.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", type=Path, metavar="FOLDER")
    folder = parser.parse_args().into
    with TestCluster(find_nomad(print)) as cluster, chromium() as browser:
        cluster.start()
        with served(cluster.env) as ui:
            if folder:
                take(browser, ui.url, ".empty:has(code)", folder, "empty")
            big, small = fill(cluster)
            healthy = [node_and_allocations(cluster, each) for each in (big, small)]
            add_trouble(cluster, big)
            page = open_page(browser, ui.url, {"width": 1360, "height": 600})
            for shown in (".device .idle", ".in-the-way", ".faulty", "#teams :text('0.1')"):
                expect(page.locator(shown).first).to_be_visible(timeout=240_000)
            if not folder:
                page.screenshot(path=REPOSITORY / "docs/ui.png", full_page=True)
                return
            take(browser, ui.url, ".node", folder, "2-nodes")
            page.get_by_role("heading").get_by_text(big.name).click()
            page.locator(".device:has(.idle)").first.click()
            take(browser, page.url, "#load b", folder, "1-node")
        faulty = node_and_allocations(cluster, big)
        for count in (50, 1000):
            nodes = [faulty if at % 331 == 20 else healthy[at % 3 // 2] for at in range(count)]
            with many_nodes(cluster, nodes) as mock, served({"NOMAD_ADDR": mock.address}) as ui:
                take(browser, ui.url, "#teams :text('hours')", folder, f"{count}-nodes")


if __name__ == "__main__":
    main()
