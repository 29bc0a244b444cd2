"""The tarball: any folder, the oldest glibc, both architectures, certificates and licences."""

import json
import re
import shutil
import ssl
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme
import urllib3
from support.browser import served
from support.bundles import oldest_glibc, unpack
from support.cluster import device, job
from support.processes import REPOSITORY

from nomad_gpu import __version__
from nomad_gpu.processes import read_proc
from nomad_gpu.sim.node import SimulatedNode
from nomad_gpu.sim.nomad.agent import wait_until

pytestmark = [pytest.mark.package, pytest.mark.timeout(1500)]

LOAD_EVERY_EXTENSION = """
import ctypes, os, pathlib, sys
for path in pathlib.Path(sys.prefix).rglob("*.so"):
    ctypes.CDLL(str(path))
print(os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"))
"""
# Python starts children, so the kernel must know the emulator. Only this namespace is told of it.
ENTER = """
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
cat /usr/lib/binfmt.d/qemu-aarch64.conf > /proc/sys/fs/binfmt_misc/register
for folder in /proc /dev; do mkdir -p "$0$folder"; mount --rbind $folder "$0$folder"; done
exec chroot "$0" "$@"
"""
SYSTEM_AUTHORITIES = [
    "etc/ssl/certs/ca-certificates.crt",
    "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
]


class NoNodes(BaseHTTPRequestHandler):
    """Something to open a TLS connection to."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"[]")


def run(*command, env=None):
    result = subprocess.run(command, env=env or {}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_it_runs_from_any_folder_and_writes_nothing_there(cluster, built, tmp_path):
    bundle = unpack(built("tar.gz"), tmp_path / "a folder's $name/bin")
    files = set(bundle.rglob("*"))
    (tmp_path / "link").symlink_to(bundle / "bin/nomad-gpu")
    assert __version__ in run(tmp_path / "link", "--version", env={"PYTHONHOME": "/nowhere"})

    node = cluster.node("l4", start=False)
    assert "Wrote" in run(tmp_path / "link", "--config", node.config_dir, "install")
    cluster.start_client(node)
    (allocation,) = cluster.run(job("steady", device()))
    assert cluster.environment(allocation)["NOMAD_GPU_UUIDS"] == node.gpus.uuid(0)
    assert str(bundle) in read_proc(cluster.plugin_pid(node), "cmdline")
    with served(cluster.env, program=[tmp_path / "link"]) as ui:
        assert urllib3.request("GET", f"{ui.url}static/page.js").status == 200
        wait_until("the page", lambda: b"steady" in urllib3.request("GET", f"{ui.url}view").data)
    assert set(bundle.rglob("*")) == files


def test_the_files_are_root_s_and_match_their_checksums(built, dist):
    with tarfile.open(built("tar.gz")) as archive:
        assert {(each.uid, each.gid, each.mode & 0o022) for each in archive} == {(0, 0, 0)}
    checked = subprocess.check_output(["sha256sum", "--check", "SHA256SUMS"], cwd=dist, text=True)
    assert checked.count(": OK") == 8


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_it_needs_only_glibc_2_28(built, tmp_path, arch):
    """In a root that has nothing else, the bundle's Python runs the CLI on simulated GPUs."""
    root = oldest_glibc(arch, tmp_path / "c")
    bundle = unpack(built("tar.gz", arch), root / "opt")
    python = "/" / bundle.relative_to(root) / "runtime/bin/python3"
    SimulatedNode.create(root / "gpus", ["a100", "l4"]).partition(0, {0: "3g.20gb"})

    enter = ["unshare", "--map-root-user", "--mount", "sh", "-ec", ENTER, root, python]
    env = {"PATH": "/usr/sbin:/usr/bin", "NOMAD_GPU_SIMULATOR": "/gpus", "NOMAD_ADDR": "none"}
    assert run(*enter, "-c", LOAD_EVERY_EXTENSION, env=env) == f"{arch} glibc 2.28\n"
    assert run(*enter, "-m", "nomad_gpu.plugin", "--check", env=env) == f"{__version__}\n"
    devices = json.loads(run(*enter, "-m", "nomad_gpu.cli", "devices", "--json", env=env))
    assert "3g.20gb" in json.dumps(devices["gpus"][0])
    assert len(devices["gpus"]) == 2
    shutil.rmtree(tmp_path / "c")


def test_it_trusts_the_system_s_certificate_authorities(built, bare, tmp_path):
    bundle, authority = unpack(built("tar.gz"), tmp_path / "unpacked"), trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with HTTPServer(("127.0.0.1", 0), NoNodes) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        bare.env["NOMAD_ADDR"] = f"https://127.0.0.1:{server.server_port}"
        try:
            assert "certificate" in bare.run(bundle / "bin/nomad-gpu", "nodes", status=1)
            for name in SYSTEM_AUTHORITIES:
                (bare / name).parent.mkdir(parents=True, exist_ok=True)
                authority.cert_pem.write_to_path(bare / name)
                bare.run(bundle / "bin/nomad-gpu", "nodes")
                (bare / name).unlink()
        finally:
            server.shutdown()
    assert b'OPENSSLDIR: "/opt/nomad-gpu/' in (bundle / "runtime/lib/libcrypto.so.3").read_bytes()


def test_the_changelog_is_beside_the_manual(built, tmp_path):
    share = unpack(built("tar.gz"), tmp_path / "unpacked") / "share"
    assert (share / "CHANGELOG.md").read_text() == (REPOSITORY / "CHANGELOG.md").read_text()


def test_everything_that_is_locked_has_its_licence(built, tmp_path):
    licences = unpack(built("tar.gz"), tmp_path / "unpacked") / "share/licenses"
    locks = "".join(path.read_text() for path in REPOSITORY.glob("packager/locks/*-x86_64.txt"))
    locked = {line.partition("==")[0] for line in locks.splitlines() if "==" in line}
    for name in locked - {"pip", "readline", "syft"}:
        assert sum(path.stat().st_size for path in (licences / name).iterdir()) > 400, name


@pytest.mark.parametrize("lock", ["conda", "syft", "wheels"])
def test_a_wrong_hash_stops_the_build(tmp_path, lock):
    source = tmp_path / "source"
    shutil.copytree(REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "dist", "tests"))
    path = source / f"packager/locks/{lock}-x86_64.txt"
    path.write_text(re.sub(r"(sha256[=:])\w{8}", r"\g<1>00000000", path.read_text(), count=1))
    command = [source / "scripts/package", "--arch", "x86_64", "--format", "tar"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert path.name in result.stderr
    assert "Traceback" not in result.stderr
    assert list(source.glob("dist/*")) == []
