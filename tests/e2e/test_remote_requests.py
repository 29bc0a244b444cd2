"""A node's handling of requests that are replayed, late or malformed, through real variables."""

import json
import secrets
from types import SimpleNamespace

import pytest
from support.faulty_proxy import faulty_proxy
from support.laptop import Laptop, variables, wait_until_listening

from nomad_gpu.cluster.remote import paths
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.messages import TICKET_LIFE, Reply, Stage
from nomad_gpu.config import parse_config
from nomad_gpu.core.records import Cordon
from nomad_gpu.nomad.variables import TooLargeError, Variables, decoded
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.history import Entry
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.remote import exchange, history
from nomad_gpu.workflows.remote.responder import Responder

NODE, EXCHANGE = "node", "0" * 16
CORDON = {"action": "cordon", "gpus": ["0"]}


class Desk:
    """A node's responder, called by hand, with a clock that only the test moves."""

    def __init__(self, cluster, folder):
        access = {"address": cluster.env["NOMAD_ADDR"]}
        self.local = LocalNode(parse_config({"state_dir": str(folder), "nomad": access}), print)
        self.variables, self.now = Variables(cluster.api), 0.0
        self.restart()

    def restart(self):
        self.responder = Responder(self.local, NODE, lambda: self.now)

    def put(self, serial, **fields):
        usual = {"format": 1, "command": CORDON, "sender": "a@b", "rollout": EXCHANGE}
        self.variables.write(paths.request(NODE, EXCHANGE), {**usual, "serial": serial, **fields})

    def answer(self):
        if work := self.responder.take(EXCHANGE):
            work()
        return decoded(self.variables.read(paths.reply(EXCHANGE, NODE)), Reply)

    def ask(self, serial, **fields):
        self.put(serial, **fields)
        return self.answer()

    @property
    def runs(self):
        return sum(entry.action == "remote" for entry in self.local.store.history.entries())


@pytest.fixture
def desk(cluster, simulate, tmp_path):
    simulate("l4")
    return Desk(cluster, tmp_path / "state")


def test_a_request_runs_once_and_only_in_time(desk):
    ticket = desk.ask(1).ticket
    desk.now += TICKET_LIFE + 1
    assert desk.ask(2, ticket=ticket).stage is Stage.EXPIRED
    ticket = desk.ask(3).ticket
    desk.restart()
    assert desk.ask(4, ticket=ticket).stage is Stage.EXPIRED
    other = {"action": "drain", "gpus": ["0"], "force": True}
    assert desk.ask(6, ticket=desk.ask(5).ticket, command=other).stage is Stage.EXPIRED
    assert "called off" in desk.ask(8, ticket=desk.ask(7).ticket, called_off=True).error
    assert desk.runs == 0 and not desk.local.store.read_intent().cordons

    ticket = desk.ask(9).ticket
    done = desk.ask(10, ticket=ticket)
    assert (done.stage, done.outcome.changed) == (Stage.DONE, True)
    assert desk.ask(10, ticket=ticket) == done  # as when the answer to the write was lost
    desk.restart()
    assert desk.answer() == done
    assert desk.ask(11, ticket=ticket).stage is Stage.EXPIRED
    assert desk.runs == 1


def test_a_reply_marks_the_words_of_an_operator_that_it_quotes(desk):
    reason = "waits for nomad-gpu reset"
    with desk.local.store.edit_intent() as intent:
        intent.cordons[desk.local.current_gpus().gpus[0].uuid] = Cordon(reason, 0)
    (line,) = desk.ask(1, command={"action": "uncordon", "gpus": ["0"], "reason": "other"}).lines
    assert reason in line.text
    assert line.quoted == (reason,)


def test_a_run_that_a_restart_cut_short_is_reported_and_not_repeated(desk):
    desk.put(2, ticket=desk.ask(1).ticket)
    desk.variables.write(paths.reply(EXCHANGE, NODE), Reply(1, 2, Stage.RUNNING))
    desk.restart()
    assert "was restarted" in desk.answer().error
    assert desk.runs == 0


def test_a_bad_request_gets_a_message_and_changes_nothing(desk):
    layout = {"action": "mig apply", "gpus": ["0"]}
    for serial, (fields, message) in enumerate(
        [
            ({"format": 2}, "format that it does not know"),
            ({"run": "reboot"}, "unknown field `run`"),
            ({"command": CORDON | {"action": "shell"}}, "does not understand"),
            ({"command": CORDON | {"only_if_idle": True}}, "unknown field"),
            ({"command": CORDON | {"reason": "a\nb"}}, "not one line"),
            ({"command": CORDON | {"reason": "a" * 201}}, "length <= 200"),
            ({"command": CORDON | {"deadline": -1}}, ">= 0"),
            ({"command": CORDON | {"gpus": ["$(id)"]}}, "there is no GPU"),
            ({"command": CORDON | {"gpus": []}}, "there is no GPU"),
            ({"command": layout | {"layout": "../x"}}, "cannot read"),
            ({"command": layout}, "matches no GPU"),
            ({"rollout": "../x"}, "does not understand"),
        ]
    ):
        reply = desk.ask(serial, **fields)
        assert message in reply.error and reply.ticket is None, reply
    for junk in ("[", "[]", "[" * 5000, '{"format": 1}'):
        desk.restart()
        desk.local.http.write(
            f"/v1/var/nomad-gpu/requests/{NODE}/{EXCHANGE}", {"Items": {"json": junk}}
        )
        assert desk.responder.take(EXCHANGE) is None
    assert desk.responder.take("other/name") is None
    assert not desk.local.store.history.entries()


def test_a_silent_node_is_given_up_and_finds_nothing_to_do_when_it_returns(desk, monkeypatch):
    monkeypatch.setattr(exchange, "LONGEST_SILENCE", 0.2)
    talk = exchange.Exchange(desk.variables, Command(Action.CORDON, ("0",)), EXCHANGE, print)
    talk.send(NODE, ticket="1" * 16)
    reply = wait_until("the silence", talk.news)[NODE]
    assert "has not answered" in reply.error and not talk.awaited
    (name,) = desk.variables.under(paths.request(NODE))
    assert json.loads(desk.variables.read(paths.request(NODE, name)).json)["called_off"]

    desk.put(1)  # another command's, which is recent
    talk.close()
    assert list(desk.variables.under(paths.request(NODE))) == [EXCHANGE]
    monkeypatch.setattr(exchange, "_KEPT", 0)
    talk.send(NODE)
    talk.close()
    assert not desk.variables.under(paths.REQUESTS)


def test_an_outage_of_the_servers_is_not_a_node_s_silence(desk, monkeypatch):
    now = [0.0]
    clock = SimpleNamespace(monotonic=lambda: now[0], sleep=lambda seconds: None)
    monkeypatch.setattr(exchange, "time", clock)
    talk = exchange.Exchange(desk.variables, Command(Action.CORDON, ("0",)), EXCHANGE, print)
    talk.send(NODE)
    write = desk.variables.write

    def slow_write(*arguments):
        now[0] += 100
        write(*arguments)

    monkeypatch.setattr(desk.variables, "write", slow_write)
    talk.send("other")
    assert talk.news() == {}
    now[0] += exchange.LONGEST_SILENCE + 1
    assert talk.news().keys() == {NODE, "other"}


def test_a_history_too_long_for_a_variable_keeps_its_newest_entries(cluster):
    entries = [Entry(float(n), "stop", "job", secrets.token_hex(400)) for n in range(400)]
    store = Variables(cluster.api)
    with pytest.raises(TooLargeError):
        store.write("x", entries)
    history.publish(store, paths.stops("ml", NODE), entries)
    kept = history.read_stops(cluster.api, "ml", NODE)
    assert len(kept) > 50 and kept == entries[-len(kept) :]


def test_an_idle_node_is_not_woken_by_other_variables(cluster):
    node = cluster.node("l4", start=False)
    with faulty_proxy(node) as proxy:
        node.configure_plugin({"remote_control": True, "nomad": {"address": proxy.address}})
        sent = []
        proxy.trouble = lambda method, path: sent.append(path) if "/v1/var" in path else None
        cluster.start_client(node)
        wait_until_listening(cluster, node)
        wait_until("its history", lambda: variables(cluster, "history"))
        wait_until("it to block", lambda: [p for p in sent if "index=" in p and "index=0" not in p])
        before = len(sent)
        for number in range(20):
            for prefix in (paths.DOORBELLS, paths.REQUESTS):
                Variables(cluster.api).write(f"{prefix}other-{number}", {})
        Laptop(cluster).run("nodes")
        assert len(sent) == before
        check_that_on_demand_entries_bury_no_fault(cluster, node)


def check_that_on_demand_entries_bury_no_fault(cluster, node):
    def shown(*options):
        return cluster.command(node, "history", *options).stdout

    node.gpus.xid(0, 48)
    wait_until("the fault", lambda: "Xid 48" in shown())
    log = Store(node.folder / "state").history
    for number in range(3000):  # over both files of a ring, and over a variable
        action = ("on-demand", "on-demand-failed")[number % 2]
        log.record(action, "GPU 0", f"change-{number}", jobs=secrets.token_hex(400))
    wait_until("the copy", lambda: "change-2999" in shown("--node", node.name))
    for where in ([], ["--node", node.name]):
        for limit in ([], ["--last", "10"]):
            table = shown(*where, *limit)
            assert "Xid 48" in table and "change-2999" in table and "This skips" in table
            assert table.count("change-") <= 20
