"""Which requests are sent again after an election, and which fail at once."""

import http.server
import threading

import pytest

from nomad_gpu import waiting
from nomad_gpu.backoff import Backoff
from nomad_gpu.config import NomadAccess
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp

NO_LEADER, WELL = (500, "No cluster leader"), (200, "1")
PEERS = "GET /v1/status/peers"


class Agent(http.server.BaseHTTPRequestHandler):
    """Gives its server's answers in turn, and then the last for good."""

    def _serve(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(f"{self.command} {self.path}")
        answers = self.server.answers
        status, text = answers.pop(0) if len(answers) > 1 else answers[0]
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST = do_PUT = do_DELETE = _serve


@pytest.fixture
def agent(monkeypatch):
    monkeypatch.setattr(waiting, "_BACKOFF", Backoff(0.01, 0.01))
    with http.server.HTTPServer(("127.0.0.1", 0), Agent) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.requests, server.said = [], []

        def client(*answers, seconds=60):
            server.answers = list(answers)
            access = NomadAccess(address=f"http://127.0.0.1:{server.server_port}")
            return NomadHttp(access, {}).waiting_for_leader(seconds, server.said.append)

        server.client = client
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "line",
    [
        "GET /v1/nodes",
        "POST /v1/jobs/parse",
        "POST /v1/job/web/plan",
        "PUT /v1/var/a",
        "DELETE /v1/var/a",
    ],
)
def test_what_is_harmless_twice_is_sent_again_once_there_is_a_leader(agent, line):
    method, path = line.split()
    assert agent.client(NO_LEADER, NO_LEADER, NO_LEADER, WELL).write(path, method=method) == 1
    assert agent.requests == [line, PEERS, PEERS, PEERS, line]
    assert len(agent.said) == 1


@pytest.mark.parametrize(
    ("line", "query"),
    [
        ("POST /v1/allocation/a/stop", {}),
        ("POST /v1/job/web/dispatch", {}),
        ("DELETE /v1/job/web/plan", {}),
        ("PUT /v1/var/a", {"cas": 0}),
        ("PUT /v1/var/a", {"lock-acquire": ""}),
    ],
)
def test_any_other_write_is_sent_once(agent, line, query):
    method, path = line.split()
    with pytest.raises(NomadError):
        agent.client(NO_LEADER, WELL).write(path, method=method, **query)
    assert len(agent.requests) == 1


def test_a_request_that_fails_under_a_leader_is_not_waited_for(agent):
    invalid = 500, "missing job ID"
    with pytest.raises(NomadError, match="missing job ID"):
        agent.client(invalid, WELL, invalid, WELL, invalid, WELL).write("/v1/job/web/plan")
    assert not agent.said


@pytest.mark.parametrize("answer", [(500, "No path to region"), (502, "Bad Gateway"), (400, "no")])
def test_a_wrong_region_address_or_request_fails_at_once(agent, answer):
    with pytest.raises(NomadError):
        agent.client(answer, WELL).get("/v1/nodes", int)
    assert len(agent.requests) == 1


def test_the_wait_ends_with_the_request_s_own_error(agent):
    with pytest.raises(NomadError, match="GET /v1/nodes: No cluster leader"):
        agent.client(NO_LEADER, seconds=0.05).get("/v1/nodes", int)


def test_a_caller_can_do_without_the_wait(agent):
    with pytest.raises(NomadError):
        agent.client(NO_LEADER, WELL).without_waiting().get("/v1/nodes", int)
