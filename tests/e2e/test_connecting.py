"""With the same variables, nomad-gpu reaches a real agent exactly where Nomad's own CLI does."""

import json
import os
import ssl
import subprocess
import time

import pytest
from support.certificates import NAMES, Certificate
from support.cluster import TestCluster
from support.processes import nomad_gpu
from support.relays import relay

from nomad_gpu.config import NomadAccess
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.token import expiry_warning
from nomad_gpu.sim.nomad.agent import clean_environment, wait_until

CONNECTED = "Warning: no node offers an NVIDIA GPU\n"  # what an empty cluster gives
LOGIN, LOGIN_IN_URL = "ann:hunter2:/é", "ann:hunter2%3A%2F%C3%A9"


@pytest.fixture(autouse=True)
def _no_proxy_of_this_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def agree(nomad):
    """Checks that both CLIs connect or, given words of our message, that both fail for good."""

    def check(env, failure=""):
        theirs = subprocess.run(
            [nomad, "node", "status"], env=clean_environment() | env, capture_output=True, text=True
        )
        assert theirs.returncode == (1 if failure else 0), theirs.stderr
        ours = nomad_gpu("devices", "--cluster", env=env, status=theirs.returncode)
        assert failure in ours.stderr
        assert "hunter2" not in ours.stdout + ours.stderr
        if failure:
            with pytest.raises(NomadError) as caught:
                NomadHttp(NomadAccess(), env).get("/v1/nodes", list)
            assert caught.value.fix
            assert not caught.value.is_transient
        else:
            assert ours.stderr == CONNECTED

    return check


@pytest.fixture(scope="module")
def secured(nomad, tmp_path_factory):
    """Mutual TLS. The CA file has an intermediate without its root, and neither has a key usage."""
    folder = tmp_path_factory.mktemp("tls")
    authority = Certificate("intermediate", Certificate("root"))
    ca_file, _ = authority.write(folder / "ca.pem")
    cert_file, key_file = Certificate("agent", authority, NAMES).write(folder / "agent.pem")
    files = {"ca_file": ca_file, "cert_file": cert_file, "key_file": key_file}
    with TestCluster(nomad, {"tls": {"http": True, "verify_https_client": True, **files}}) as made:
        made.authority = authority
        made.env |= {
            "NOMAD_CACERT": ca_file,
            "NOMAD_CLIENT_CERT": cert_file,
            "NOMAD_CLIENT_KEY": key_file,
            "NOMAD_TLS_SERVER_NAME": NAMES[0],
        }
        made.start()
        yield made


def test_an_intermediate_with_no_key_usage_is_trusted_and_no_other_ca_is(secured, agree, tmp_path):
    agree(secured.env)
    other, _ = Certificate("intermediate").write(tmp_path / "other.pem")
    agree(secured.env | {"NOMAD_CACERT": other}, "to the CA that signed it")
    agree(secured.env | {"NOMAD_CACERT": ""}, "to the CA that signed it")


def test_the_server_name_is_checked(secured, agree):
    for name in ("", "server.mars.nomad"):
        agree(secured.env | {"NOMAD_TLS_SERVER_NAME": name}, "NOMAD_TLS_SERVER_NAME to a name")


def test_a_folder_of_cas_is_read_unless_a_file_is_named(secured, agree, tmp_path):
    other = tmp_path / "other.pem"
    other.write_bytes(Certificate("other").pem)
    env = secured.env | {"NOMAD_CACERT": "", "NOMAD_CAPATH": str(tmp_path)}
    agree(env, "is not trusted")
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/any name").write_bytes("# Autorité\n".encode() + secured.authority.pem)
    agree(env)
    agree(env | {"NOMAD_CACERT": str(other)}, "is not trusted")


@pytest.mark.parametrize(
    ("value", "failure"),
    [("1", ""), ("True", ""), ("false", "not trusted"), ("yes", "not trusted")],
)
def test_skip_verify(secured, agree, value, failure):
    unverifiable = {"NOMAD_CACERT": "", "NOMAD_TLS_SERVER_NAME": ""}
    agree(secured.env | unverifiable | {"NOMAD_SKIP_VERIFY": value}, failure)


def test_a_missing_foreign_or_expired_client_certificate_is_named(secured, agree, tmp_path):
    foreign = Certificate("me", Certificate("other"), NAMES).write(tmp_path / "foreign.pem")
    expired = Certificate("me", secured.authority, NAMES, days=-1).write(tmp_path / "expired.pem")
    for cert, key in (("", ""), foreign, expired):
        env = secured.env | {"NOMAD_CLIENT_CERT": cert, "NOMAD_CLIENT_KEY": key}
        agree(env, "to a valid certificate from the cluster's CA")


def test_the_wrong_scheme_is_named(secured, cluster, agree):
    agree({"NOMAD_ADDR": secured.env["NOMAD_ADDR"].replace("https", "http")}, "to https")
    agree({"NOMAD_ADDR": cluster.env["NOMAD_ADDR"].replace("http", "https")}, "with http://")


def test_the_user_s_tls_variables_beat_the_plugin_s_block(secured, config_file):
    missing = dict.fromkeys(("ca_file", "cert_file", "key_file"), "/missing.pem")
    config_file(nomad={"address": secured.env["NOMAD_ADDR"], "tls_server_name": "x", **missing})
    assert nomad_gpu("devices", "--cluster", env=secured.env).stderr == CONNECTED


def test_the_path_in_an_address_is_dropped(cluster, agree):
    agree({"NOMAD_ADDR": cluster.env["NOMAD_ADDR"] + "/ui/jobs?page=2"})


def test_basic_authentication(cluster, agree):
    with relay(cluster.server.ports["http"], login=LOGIN) as front:
        plain = f"http://{front.host}"
        agree({"NOMAD_ADDR": plain}, "set NOMAD_HTTP_AUTH")
        agree({"NOMAD_ADDR": plain, "NOMAD_HTTP_AUTH": LOGIN})
        agree({"NOMAD_ADDR": f"http://{LOGIN_IN_URL}@{front.host}", "NOMAD_HTTP_AUTH": "a:b"})
        agree({"NOMAD_ADDR": f"http://ann:hunter2@{front.host}", "NOMAD_HTTP_AUTH": LOGIN}, "login")


def test_a_unix_socket(cluster, agree, open_folder):
    env = {"NOMAD_ADDR": f"unix://{open_folder}/api.sock"}
    with pytest.raises(NomadError, match="No such file") as caught:
        NomadHttp(NomadAccess(), env).get("/v1/nodes", list)
    assert caught.value.connection_refused and caught.value.is_transient
    with relay(cluster.server.ports["http"], path=open_folder / "api.sock", login=LOGIN):
        agree(env | {"NOMAD_HTTP_AUTH": LOGIN})


def test_an_http_proxy(cluster, agree):
    port = cluster.server.ports["http"]
    with relay(port, login=LOGIN, header="Proxy-Authorization") as proxy:
        env = {"NOMAD_ADDR": "http://nomad.invalid:4646"}
        agree(env | {"HTTP_PROXY": f"http://{LOGIN_IN_URL}@{proxy.host}"})
        agree(env | {"http_proxy": f"ann:hunter2@{proxy.host}"}, "user:password@ in http_proxy")
        proxy.seen.clear()
        agree(cluster.env | {"HTTP_PROXY": proxy.host})
        agree({"NOMAD_ADDR": f"http://localhost:{port}", "HTTP_PROXY": proxy.host})
        assert proxy.seen == []


def test_tls_goes_through_a_proxy_s_tunnel(secured, agree, tmp_path):
    env, port = secured.env | {"NOMAD_ADDR": "https://nomad.invalid"}, secured.server.ports["http"]
    with relay(port, login=LOGIN, header="Proxy-Authorization") as proxy:
        agree(env | {"HTTPS_PROXY": f"http://{LOGIN_IN_URL}@{proxy.host}"})
        agree(env | {"HTTPS_PROXY": f"http://ann:hunter2@{proxy.host}"}, "check HTTPS_PROXY")
    certificate = Certificate("proxy", secured.authority, [*NAMES, "127.0.0.1"])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate.write(tmp_path / "proxy.pem"))
    with relay(port, tls=tls) as proxy:
        agree(env | {"HTTPS_PROXY": f"https://{proxy.host}"})


def test_the_plugin_logs_in_and_nothing_shows_its_password(cluster, tmp_path):
    node = cluster.node("l4", start=False)
    with relay(node.ports["http"], login=LOGIN) as front:
        node.configure_plugin({"nomad": {"address": f"http://{LOGIN_IN_URL}@{front.host}"}})
        cluster.start_client(node)
        wait_until("the plugin to log in", lambda: len(front.seen) > 0)
        doctor = cluster.command(node, "doctor", "--json", "--report", tmp_path / "report").stdout
        assert f"http://{front.host} is this node's agent" in doctor
        check = cluster.command(node, "config", "check", "--json").stdout
        assert json.loads(check)["config"]["nomad"]["address"] == f"http://ann:***@{front.host}"
    unreachable = cluster.command(node, "doctor", status=1).stdout
    assert "cannot reach Nomad" in unreachable
    files = [node.log, tmp_path / "report", *(node.folder / "state").glob("*.json*")]
    assert "hunter2" not in doctor + check + unreachable + "".join(f.read_text() for f in files)


def test_the_region_moves_questions_about_the_cluster_and_none_about_this_node(
    private_cluster, nomad
):
    cluster, west = private_cluster, {"NOMAD_REGION": "west"}
    node = cluster.node("l4", start=False)
    node.env |= west
    cluster.start_client(node)
    cluster.wait_for_healthy(node, [node.gpus.uuid(0)])
    lost = cluster.command(node, "devices", "--cluster", env=west, status=1).stderr
    assert 'lists a region "west"' in lost
    with TestCluster(nomad, {"region": "west"}) as other:
        other.start()
        cluster.cli("server", "join", f"127.0.0.1:{other.server.ports['serf']}")
        wait_until("both regions", lambda: "west" in cluster.api.get("/v1/regions", list))

        assert "L4" in cluster.command(node, "devices", "--cluster").stdout
        assert "L4" not in cluster.command(node, "devices", "--cluster", env=west).stdout
        assert "they list what the plugin sees" in cluster.command(node, "doctor", env=west).stdout
        assert cluster.command(node, "devices", env=west).stderr == ""
        cluster.command(node, "drain", "0", "--yes", env=west)


def test_no_token_expires_where_acls_are_off(cluster):
    assert expiry_warning(cluster.api, time.time()) is None
