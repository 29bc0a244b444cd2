"""What a NomadError carries, from a small server on loopback that refuses everything."""

import http.server
import socket
import threading

import pytest

from nomad_gpu.config import NomadAccess
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad import acl
from nomad_gpu.nomad.http import NomadHttp


def client_of(port):
    access = NomadAccess(address=f"http://127.0.0.1:{port}")
    return NomadHttp(access, {}, token_fix="get a token")


def error_from(client):
    with pytest.raises(NomadError) as caught:
        client.get("/v1/nodes", object)
    return caught.value


class Refuser(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, text = self.server.refusal
        self.send_response(status)
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())


@pytest.fixture
def refused_with():
    with http.server.HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def client(status, text):
            server.refusal = status, text
            return client_of(server.server_port)

        yield client
        server.shutdown()


def test_a_refusal_keeps_nomads_words_apart_from_ours(refused_with):
    error = error_from(refused_with(403, "Permission denied")).within("GPU 0")

    assert (error.status, error.answer, error.fix) == (403, "Permission denied", "get a token")
    assert str(error) == "GPU 0: Nomad refused GET /v1/nodes: Permission denied; get a token"
    assert not error.connection_refused


def test_an_agent_that_wants_https_gets_that_as_the_fix(refused_with):
    answer = "Client sent an HTTP request to an HTTPS server."
    error = error_from(refused_with(400, answer))

    assert error.answer == answer
    assert error.cause.endswith("an HTTPS server")
    assert error.fix.startswith("set nomad.address to https")


def test_a_token_may_do_anything_where_acls_are_off(refused_with):
    assert acl.policies(refused_with(400, "ACL support disabled")) is None


def test_a_closed_port_is_a_refused_connection():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        error = error_from(client_of(closed.getsockname()[1]))

    assert error.connection_refused
    assert (error.status, error.answer) == (None, "")


def test_the_same_words_from_the_agent_are_no_refused_connection(refused_with):
    assert not error_from(refused_with(500, "rpc error: Connection refused")).connection_refused
