"""What a NomadError carries, from a small server on loopback that refuses everything."""

import http.server
import os
import socket
import threading

import pytest
from support.certificates import NAMES, Certificate
from support.processes import nomad_gpu

from nomad_gpu.config import NomadAccess
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad import acl
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.proxy import proxy_for
from nomad_gpu.nomad.transport import read_route


def client_of(port):
    access = NomadAccess(address=f"http://127.0.0.1:{port}")
    return NomadHttp(access, {}, token_fix="get a token")


def error_from(client):
    with pytest.raises(NomadError) as caught:
        client.get("/v1/nodes", object)
    return caught.value


class Refuser(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        answers = self.server.answers
        status, text = answers.pop(0) if len(answers) > 1 else answers[0]
        self.send_response(status)
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())


@pytest.fixture
def refused_with():
    with http.server.HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def client(status, text, *later):
            server.answers = [(status, text), *later]
            return client_of(server.server_port)

        yield client
        server.shutdown()


def test_a_refusal_keeps_nomads_words_apart_from_ours(refused_with):
    error = error_from(refused_with(403, "Permission denied")).within("GPU 0")

    assert (error.status, error.answer, error.fix) == (403, "Permission denied", "get a token")
    assert str(error) == "GPU 0: Nomad refused GET /v1/nodes: Permission denied; get a token"
    assert not error.connection_refused


def test_a_token_that_has_worked_is_tried_again_as_a_server_may_have_just_restarted(refused_with):
    denied = 403, "Permission denied"
    client = refused_with(200, "1", denied, denied, (200, "2"), denied)
    assert [client.get("/v1/nodes", int) for _ in range(2)] == [1, 2]
    assert error_from(client).status == 403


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


@pytest.mark.parametrize(
    ("status", "text", "is_transient"),
    [
        (500, "No cluster leader", True),
        (500, "failed to resolve ACL token: no servers", True),
        (429, "slow down", True),
        (200, '[{"ID": "a"},', True),
        (200, "<html>", False),
        (400, "bad request", False),
        (404, "not found", False),
    ],
)
def test_only_what_may_pass_is_transient(refused_with, status, text, is_transient):
    assert error_from(refused_with(status, text)).is_transient == is_transient


@pytest.fixture
def closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


@pytest.fixture
def lasting_error(closed_port):
    """The message for settings that are so wrong that no connection is tried."""

    def message(environ=None, **settings):
        environ = {"NOMAD_ADDR": f"https://127.0.0.1:{closed_port}", **(environ or {})}
        error = error_from(NomadHttp(NomadAccess(**settings), environ))
        assert error.fix and not error.is_transient
        assert str(error).isprintable()
        return str(error)

    return message


@pytest.mark.parametrize("key", ["token_file", "ca_file", "cert_file", "key_file"])
def test_a_file_that_is_endless_huge_or_binary_is_named(lasting_error, tmp_path, key):
    cert_file, key_file = Certificate("me", names=NAMES).write(tmp_path / "me.pem")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "huge").write_bytes(b"a" * 3_000_000)
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    (tmp_path / "zeros").write_bytes(bytes(36))
    unusable = "Secret ID" if key == "token_file" else "PEM"
    for path, words in {
        "/dev/zero": "is not a regular file",
        tmp_path / "pipe": "is not a regular file",
        tmp_path: "is not a regular file",
        tmp_path / "huge": "KiB; check that it is the right file",
        tmp_path / "binary": unusable,
        tmp_path / "zeros": unusable,
        tmp_path / "missing": "No such file",
    }.items():
        message = lasting_error(**{"cert_file": cert_file, "key_file": key_file, key: str(path)})
        assert str(path) in message and words in message


def test_a_key_that_is_locked_absent_or_another_s_is_named(lasting_error, tmp_path):
    cert_file, locked = Certificate("me", names=NAMES).write(tmp_path / "me.pem", b"passphrase")
    _, other = Certificate("other", names=NAMES).write(tmp_path / "other.pem")
    assert "has a passphrase" in lasting_error(cert_file=cert_file, key_file=locked)
    assert "mismatch" in lasting_error(cert_file=cert_file, key_file=other)
    assert "NOMAD_CLIENT_KEY" in lasting_error(cert_file=cert_file)


def test_a_folder_with_no_ca_is_named(lasting_error, tmp_path):
    (tmp_path / "README").write_text("nothing here")
    assert "holds no certificate" in lasting_error({"NOMAD_CAPATH": str(tmp_path)})


@pytest.mark.parametrize(
    "name",
    ["NOMAD_ADDR", "NOMAD_TOKEN", "NOMAD_HTTP_AUTH", "NOMAD_TLS_SERVER_NAME", "NOMAD_REGION"],
)
def test_a_variable_that_is_not_text_is_named(closed_port, name):
    env = {"NOMAD_ADDR": f"https://127.0.0.1:{closed_port}", name: "hunter2\udcff"}
    printed = nomad_gpu("devices", "--cluster", env=env, status=1).stderr
    assert printed == f"Error: {name} is not UTF-8 text; set it again, in UTF-8\n"


def test_a_path_or_a_value_that_is_not_text_gets_a_message(lasting_error, closed_port):
    assert r"cannot read /\udcff" in lasting_error({"NOMAD_CACERT": "/\udcff"})
    for body, query in (({"Meta": "\ud800"}, {}), (None, {"namespace": "\udcff"})):
        with pytest.raises(NomadError, match="is not UTF-8 text"):
            client_of(closed_port).write("/v1/client/metadata", body, **query)


@pytest.mark.parametrize(
    "address",
    [
        "ann:hunter2@127.0.0.1:1",
        "http://ann:hunter2@127.0.0.1:port",
        "http://ann:hunter2@[::1",
        "http://ann:hun/hunter2@127.0.0.1:1",
        "http://127.0.0.1:1#hunter2@127.0.0.1:1",
        "http://ann:a@b?hunter2@127.0.0.1:1",
        "ftp://ann:hunter2@127.0.0.1:1",
    ],
)
def test_a_wrong_address_is_shown_without_its_password(lasting_error, address):
    message = lasting_error({"NOMAD_ADDR": address})
    assert ":***@" in message and "hunter2" not in message
    assert "hunter2" not in NomadHttp(NomadAccess(), {"NOMAD_ADDR": address}).address


def test_a_proxy_that_is_down_is_named_without_its_password(closed_port):
    proxy = f"http://ann:hunter2@127.0.0.1:{closed_port}"
    environ = {"NOMAD_ADDR": "http://nomad.invalid", "HTTP_PROXY": proxy}
    error = error_from(NomadHttp(NomadAccess(), environ))
    assert f"through the proxy http://127.0.0.1:{closed_port}: Connection refused" in str(error)
    assert error.is_transient and not error.connection_refused


def test_a_socks_proxy_is_refused_without_its_password(lasting_error, closed_port):
    proxy = f"socks5://ann:hunter2@127.0.0.1:{closed_port}"
    message = lasting_error({"NOMAD_ADDR": "http://nomad.invalid", "HTTP_PROXY": proxy})
    assert "no http or https proxy" in message and "hunter2" not in message


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        ("localhost", "", True),
        ("127.8.0.1:4646", "", True),
        ("[::1]:4646", "", True),
        ("a.test", "", False),
        ("a.test", "b.test, *", True),
        ("a.test", "A.TEST", True),
        ("n.a.test", "a.test", True),
        ("na.test", "a.test", False),
        ("a.test", ".a.test", False),
        ("n.a.test", "*.a.test", True),
        ("a.test", "a.test:80", True),
        ("a.test:4646", "a.test:80", False),
        ("192.0.2.7", "192.0.2.0/24", True),
        ("192.0.2.7", "2001:db8::/32,2.7,a/b", False),
        ("192.0.2.7:4646", "192.0.2.7:4646", True),
        ("[2001:db8::1]", "2001:db8:0::1", True),
        ("[2001:db8::1]:4646", "[2001:db8::1]:80", False),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(host, no_proxy, is_direct):
    proxy = proxy_for(f"http://{host}", {"HTTP_PROXY": "proxy.test:3128", "no_proxy": no_proxy})
    assert (proxy is None) == is_direct


def test_each_scheme_has_its_own_proxy_and_upper_case_wins():
    environ = {"HTTP_PROXY": "upper.test", "http_proxy": "lower.test", "ALL_PROXY": "all.test"}
    assert proxy_for("http://a.test", environ).url == "http://upper.test"
    assert proxy_for("https://a.test", environ) is None


def test_the_node_s_own_ip_address_is_never_sent_to_the_agent_s_proxy():
    address, environ = "http://192.0.2.7:4646", {"HTTP_PROXY": "proxy.test"}
    assert read_route(NomadAccess(address=address), environ).proxy is None
    assert read_route(NomadAccess(), environ | {"NOMAD_ADDR": address}).proxy
