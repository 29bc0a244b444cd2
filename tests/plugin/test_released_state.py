"""What earlier releases stored in state_dir opens whole, and still means the same."""

import json
import shutil

import msgspec
import pytest
from support.cluster import HALVES
from support.processes import nomad_gpu
from support.released import RELEASED, missing_from

from nomad_gpu.core.records import Intent, Observed, PluginStatus
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state import files
from nomad_gpu.state.store import Store
from nomad_gpu.workflows import mps

STORED = RELEASED / "format-1/state_dir"
KINDS = {"state": Intent, "memory": Observed, "status": PluginStatus, "record": mps.Record}
SHARE = [
    {"match": ["2"], "replicas": 2, "mps": True},
    {"match": ["3"], "memory_unit": "8GiB", "over_budget": "stop"},
]


@pytest.mark.parametrize("path", sorted(STORED.rglob("*.json")), ids=lambda path: path.name)
def test_no_stored_field_is_lost_or_changed(path):
    contents = files.read(path, KINDS[path.name.partition(".")[0]])
    written_again = json.loads(msgspec.json.encode(contents))
    assert missing_from(written_again, json.loads(path.read_text())["contents"]) == []


def test_the_whole_history_is_read():
    texts = [(STORED / name).read_text() for name in ("history.old.jsonl", "history.jsonl")]
    stored = [json.loads(line) for text in texts for line in text.splitlines() if line]
    read = msgspec.to_builtins(Store(STORED).history.entries())
    assert missing_from(read, stored) == []


def test_a_drain_that_kept_no_reason_of_its_own_has_its_cordon_s():
    cordons = Store(STORED).read_intent().cordons.values()
    assert {each.reason: each.drained_for for each in cordons} == {
        "the fan is loud": (),
        "to be replaced": ("to be replaced",),
    }


def copy_for(gpus, stored, folder):
    """Copies a released state_dir, and makes `gpus` the machine on which it was written."""
    cards = Store(stored).read_observed().cards
    for index, card in enumerate(cards):
        gpus.change(index, uuid=card.gpu.uuid, recovery_action=card.gpu.vitals.recovery_action)
    # The same boot, and the same load of the driver, as when the files were written.
    epoch = cards[0].epoch
    (gpus.root / "proc/sys/kernel/random/boot_id").write_text(epoch.boot)
    this_load = (gpus.root / "sys/module/nvidia").stat().st_ino
    shutil.copytree(stored, folder, dirs_exist_ok=True)
    folder.chmod(0o755)
    for path in folder.glob("*.json"):
        path.write_text(path.read_text().replace(f": {epoch.driver_load}\n", f": {this_load}\n"))


def test_a_plugin_carries_on_from_it(open_folder, simulate, launch, config_file):
    models = ("a100", "h100", "l4", "l40s", "t4", "t4", "l4", "a100")
    gpus = simulate(*models, mig={0: HALVES, 1: {4: "3g.40gb"}, 7: HALVES})
    copy_for(gpus, STORED, open_folder)

    config = {"state_dir": str(open_folder), "share": SHARE}
    config_file(**config)
    plugin = launch(gpus, **config)
    shares = [f"{gpus.uuid(2)}::mps-{number}-of-2" for number in (1, 2)]
    shares += [f"{gpus.uuid(3)}::8192mib-{number}" for number in range(1, 6)]
    instances = [gpus.mig_uuids(0)[0], *gpus.mig_uuids(1), *gpus.mig_uuids(7)]
    plugin.wait_for_healthy(shares + instances)
    reasons = {name: each.health_description for name, each in plugin.devices().items()}
    assert "Xid 95" in reasons[gpus.mig_uuids(0)[1]]
    assert reasons[gpus.uuid(4)] == "cordoned: the fan is loud"
    assert reasons[gpus.uuid(5)] == "drained: to be replaced"
    assert "Xid 119" in reasons[gpus.uuid(6)]
    wait_until("the drained GPU to be closed", lambda: not gpus.is_open(5))
    assert len(Store(open_folder).read_intent().layouts) == 3

    assert "re-partition of GPU 1 is unfinished" in nomad_gpu("devices").stderr
    nomad_gpu("mig", "apply", "--gpu", "1", "--layout", "3g.40gb,1g.10gb:3", "--force")
    wait_until("the new instances", lambda: set(gpus.mig_uuids(1)) <= plugin.healthy())
    assert len(gpus.mig_uuids(1)) == 4


def test_a_plugin_carries_on_with_what_was_made_on_demand(open_folder, simulate, launch):
    gpus = simulate("h100", "h100", "l40s", mig={0: {0: "3g.40gb", 4: "1g.10gb", 6: "1g.10gb"}})
    copy_for(gpus, RELEASED / "0.2.0/on-demand", open_folder)
    share = [
        {"match": ["2"], "memory_unit": "8GiB", "on_demand": True},
        {"match": ["3g.40gb"], "replicas": 2, "on_demand": True},
    ]
    on_demand = [{"match": ["*"]}]
    plugin = launch(gpus, state_dir=str(open_folder), share=share, mig_on_demand=on_demand)
    shared, *small = gpus.mig_uuids(0)
    ids = {*small, gpus.uuid(1), f"{shared}::1-of-2", f"{shared}::2-of-2"}
    ids |= {f"{gpus.uuid(2)}::8192mib-{number}" for number in range(1, 6)}
    assert set(plugin.devices()) == ids
    store = Store(open_folder)
    made = wait_until("the first pass", lambda: store.read_observed().on_demand.made)
    assert [each.start for each in made[gpus.uuid(0)].layout] == [0, 4, 6]
    assert store.read_observed().on_demand.gpus == {gpus.uuid(0), gpus.uuid(1)}
