"""What 0.2.0 stored, or sent to other nodes, is read whole and written again the same."""

import base64
import json
import zlib

import msgspec
import pytest
from support.released import RELEASED, missing_from
from support.stand_in import NomadStandIn

from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.remote import paths
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.messages import RemoteRequest, Reply
from nomad_gpu.core.mig import meta
from nomad_gpu.core.offers.inventory import SUMMARY_ATTRIBUTE
from nomad_gpu.core.offers.summary import summary_in
from nomad_gpu.core.on_demand import messages
from nomad_gpu.core.on_demand.messages import Board, NodeReport, Orders
from nomad_gpu.core.records import Intent, Observed, PluginStatus
from nomad_gpu.core.usage.activity import holder_key
from nomad_gpu.nomad.election import Election
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.variables import Variables, decoded
from nomad_gpu.state import files
from nomad_gpu.state.stops import OpenStop
from nomad_gpu.state.store import Store
from nomad_gpu.workflows import mps
from nomad_gpu.workflows.cluster.board import read_board
from nomad_gpu.workflows.remote import history
from nomad_gpu.workflows.remote.reset_rollouts import RolloutRecord

FOLDER = RELEASED / "0.2.0"
STORED = {
    "state": Intent,
    "memory": Observed,
    "status": PluginStatus,
    "cdi": dict[str, list[str]],
    "record": mps.Record,
    "stop": OpenStop,
}
SENT = {
    "requests/": RemoteRequest,
    "replies/": Reply,
    "on-demand/reports/": NodeReport,
    "on-demand/orders/": Orders,
    "on-demand/board": Board,
}


def lines_of(name):
    return [json.loads(line) for line in (FOLDER / name).read_text().splitlines() if line]


def as_written(value):
    return json.loads(msgspec.json.encode(value))


def document_in(items):
    """The JSON in a variable's items."""
    if "json" in items:
        return json.loads(items["json"])
    return json.loads(zlib.decompress(base64.b64decode(items["json_zlib_base64"])))


def sent_to(prefix):
    """The recorded writes to the variables under a prefix."""
    writes = lines_of("variables.jsonl") + lines_of("rare/variables.jsonl")
    found = [each for each in writes if each["path"].startswith(f"nomad-gpu/{prefix}")]
    assert found, f"nothing was recorded under {prefix}"
    return found


def nomad_with(*recorded):
    nomad = NomadStandIn()
    for each in recorded:
        nomad.variables.store(each["path"], each["body"]["Items"])
    return nomad


def written_to(nomad):
    """The writes of variables, in the form in which they were recorded."""
    writes = nomad.asked("PUT /v1/var/*")
    return [{"path": each.path.removeprefix("/v1/var/"), "body": each.body} for each in writes]


@pytest.mark.parametrize(
    "path",
    sorted(FOLDER.glob("*/**/*.json")),
    ids=lambda path: str(path.relative_to(FOLDER)),
)
def test_no_stored_field_is_lost_or_changed(path, tmp_path):
    kind = OpenStop if path.parent.name == "stops" else STORED[path.name.partition(".")[0]]
    files.write(tmp_path / "again.json", files.read(path, kind))
    again = json.loads((tmp_path / "again.json").read_text())
    assert missing_from(again, json.loads(path.read_text())) == []


def test_each_stored_file_is_found_where_it_was_left():
    folder = FOLDER / "busy"
    store, (record,) = Store(folder), mps.records(str(folder)).values()
    found = {
        "state.json": store.read_intent().cordons,
        "memory.json": store.read_observed().handovers,
        "cdi.json": store.read_cdi_sets(),
        "stops/": store.stops.unconfirmed(),
        "mps/": record,
        "status.json": store.has_status(),
    }
    assert [name for name, contents in found.items() if not contents] == []


@pytest.mark.parametrize("folder", ["busy", "on-demand"])
def test_the_whole_history_is_read(folder):
    read = as_written(Store(FOLDER / folder).history.entries())
    assert missing_from(read, lines_of(f"{folder}/history.jsonl")) == []


@pytest.mark.parametrize("prefix", SENT)
def test_no_field_of_a_message_is_lost_or_changed(prefix):
    for sent in sent_to(prefix):
        nomad, path = nomad_with(sent), sent["path"].removeprefix("nomad-gpu/")
        Variables(nomad.http).write(path, decoded(Variables(nomad.http).read(path), SENT[prefix]))
        (again,) = written_to(nomad)
        assert again["path"] == sent["path"]
        now, then = (document_in(each["body"]["Items"]) for each in (again, sent))
        assert missing_from(now, then) == []


def test_a_request_gains_no_field_that_its_command_does_not_use():
    """A node refuses a request with a field that it does not know."""
    for sent in sent_to("requests/"):
        then = document_in(sent["body"]["Items"])
        assert as_written(msgspec.convert(then, RemoteRequest)) == then


def test_the_fields_that_are_sent_as_arrays_keep_their_places():
    sent = sent_to("on-demand/board")[0]
    first = document_in(sent["body"]["Items"])["notes"][0]
    note = read_board(nomad_with(sent).http).board.notes[0]
    names = ["namespace", "job", "group", "queued", "since", "state", "text", "served", "fix"]
    assert as_written([getattr(note, name) for name in names]) == first
    piece = msgspec.convert([1, 4, "MIG-a"], messages.CardDevice)
    assert (piece.kind, piece.start, piece.uuid) == (1, 4, "MIG-a")


@pytest.mark.parametrize("sent", sent_to("history/") + sent_to("stops/"))
def test_a_reported_history_is_read_and_written_the_same(sent):
    # Both kinds of report have one format, so the reader of one will do for both.
    nomad = nomad_with(sent | {"path": "nomad-gpu/stops/default/node"})
    entries, then = (
        history.read_stops(nomad.http, "default", "node"),
        document_in(sent["body"]["Items"]),
    )
    left_out = [] if then["is_whole"] else entries[:1]
    history.publish(Variables(nomad.http), "history/node", left_out + entries)
    items = written_to(nomad)[0]["body"]["Items"]
    assert items.keys() == sent["body"]["Items"].keys()
    assert missing_from(document_in(items), then) == []


def test_each_variable_is_where_it_was():
    def rest(prefix):
        """The parts of a recorded path that follow the prefix."""
        return sent_to(prefix)[0]["path"].removeprefix(f"nomad-gpu/{prefix}").split("/")

    now = [
        paths.doorbell(*rest("doorbells/")),
        paths.request(*rest("requests/")),
        paths.reply(*rest("replies/")),
        paths.history(*rest("history/")),
        paths.stops(*rest("stops/")),
        messages.REPORTS + rest("on-demand/reports/")[0],
        messages.ORDERS + rest("on-demand/orders/")[0],
        messages.BOARD,
    ]
    recorded = {each["path"] for each in sent_to("")}
    assert [path for path in now if f"nomad-gpu/{path}" not in recorded] == []


def test_an_unfinished_rollout_of_resets_is_taken_up():
    (sent,) = sent_to("rollouts/")
    command, targets = Command(Action.RESET, ("0",)), Targets(("gpu-node-*",))
    rollout = RolloutRecord(Variables(nomad_with(sent).http), command, targets, node_count=2)
    assert {"id": rollout.id} == document_in(sent["body"]["Items"])


def test_both_releases_contend_for_the_same_locks():
    nomad = nomad_with()
    assert Election(Variables(nomad.http), messages.LOCK).is_won()
    with NomadNode(nomad.http).turn_to_move("default"):
        claim, turn = written_to(nomad)
    (earlier_claim,), (earlier_turn,) = sent_to("on-demand/planner"), sent_to("drain")
    assert (claim["path"], turn["path"]) == (earlier_claim["path"], earlier_turn["path"])
    kinds = {type(document_in(each["body"]["Items"])) for each in (claim, earlier_claim)}
    assert kinds == {str}


def test_no_field_of_a_summary_is_lost_or_changed():
    for attributes in lines_of("summaries.jsonl") + lines_of("rare/summaries.jsonl"):
        text = attributes[SUMMARY_ATTRIBUTE]["String"]
        assert missing_from(as_written(summary_in(text)), json.loads(text)) == []


def test_an_idle_holder_has_the_same_key():
    idle = json.loads((FOLDER / "busy/memory.json").read_text())["contents"]["idle"]
    (holder,) = lines_of("idle-holder.jsonl")
    assert holder_key(holder["allocation"], holder["device"]) in idle


def test_node_meta_has_the_same_keys_and_states():
    for sent in lines_of("node-meta.jsonl"):
        key, _, layout = sent["gpu.mig.state_for"].partition("=")
        wanted = meta.wanted_in({f"gpu.mig.layout.{key}": layout})
        failure = sent["gpu.mig.state"].partition("failed: ")[2]
        standing = meta.LayoutState(failure, sent["gpu.mig.waiting_for"] or "")
        assert missing_from(meta.report(wanted, standing), sent) == []
