import functools
import hashlib
import http.server
import os
import threading
import zipfile

import pytest

from nomad_gpu.errors import RefusedError
from nomad_gpu.sim.nomad.binary import VERSION, find_nomad


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """The only folder on PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def add(name, script=""):
        (tmp_path / name).write_text(f"#!/bin/sh\nPATH=/bin:/usr/bin\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    return add


@pytest.fixture
def releases(tmp_path):
    folder = tmp_path / "releases" / VERSION
    folder.mkdir(parents=True)
    sums = ""
    for architecture in ("amd64", "arm64"):
        archive = folder / f"nomad_{VERSION}_linux_{architecture}.zip"
        with zipfile.ZipFile(archive, "w") as contents:
            contents.writestr("nomad", "released")
        sums += f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}\n"
    (folder / f"nomad_{VERSION}_SHA256SUMS").write_text(sums)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", folder
        server.shutdown()


def test_path_comes_first(tools, releases):
    expected = tools("nomad")
    assert find_nomad(print, releases[0]) == expected


@pytest.mark.parametrize("tool", ["micromamba", "conda"])
def test_conda_forge_comes_second(tools, releases, tool):
    tools(tool, 'mkdir -p "$4/bin"; echo "$@" >"$4/bin/nomad"')
    assert f"conda-forge nomad={VERSION}" in find_nomad(print, releases[0]).read_text()


def test_the_release_comes_last_and_is_kept(tools, releases):
    tools("conda", "exit 1")
    binary = find_nomad(print, releases[0])
    assert binary.read_text() == "released"
    assert os.access(binary, os.X_OK)
    assert find_nomad(print, releases[0] + "/gone") == binary


def test_a_release_with_the_wrong_checksum_is_thrown_away(tools, releases, tmp_path):
    for archive in releases[1].glob("*.zip"):
        archive.write_bytes(archive.read_bytes() + b"tampered")
    with pytest.raises(RefusedError, match="checksum"):
        find_nomad(print, releases[0])
    assert [file.name for file in (tmp_path / "cache/nomad-gpu").iterdir()] == ["lock"]


def test_no_source_at_all_says_what_to_do(tools, releases):
    with pytest.raises(RefusedError, match="Put a `nomad` binary on PATH"):
        find_nomad(print, releases[0] + "/gone")
