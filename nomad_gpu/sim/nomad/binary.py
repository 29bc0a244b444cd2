"""Finds a Nomad for the demo and the tests: on PATH, from conda-forge, or from HashiCorp."""

import fcntl
import hashlib
import http.client
import io
import os
import platform
import shutil
import subprocess
import urllib.request
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nomad_gpu.errors import RefusedError

VERSION = "1.11.3"
RELEASES = "https://releases.hashicorp.com/nomad"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def find_nomad(report: Callable[[str], None], releases: str = RELEASES) -> Path:
    if found := shutil.which("nomad"):
        return Path(found).absolute()
    binary = cache_folder() / f"nomad-{VERSION}"
    try:
        with cache_lock():
            if not binary.exists():
                binary.unlink(missing_ok=True)  # a link whose target was removed
                if not _install_from_conda(binary, report):
                    report(f"Downloading Nomad {VERSION} from {releases}")
                    _download(releases, binary)
    except (OSError, http.client.HTTPException) as error:
        raise RefusedError(
            f"Nomad is not on PATH, and getting it failed ({error}). "
            "Put a `nomad` binary on PATH, or install micromamba"
        ) from None
    return binary


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nomad-gpu")


@contextmanager
def cache_lock() -> Iterator[None]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with (cache_folder() / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _install_from_conda(binary: Path, report: Callable[[str], None]) -> bool:
    prefix = binary.with_name(f"conda-{VERSION}")
    for tool in filter(shutil.which, ("micromamba", "mamba", "conda")):
        report(f"Installing Nomad {VERSION} from conda-forge with {tool}, into {prefix}")
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        command = [tool, "create", "--yes", "--prefix", str(prefix), *channel, f"nomad={VERSION}"]
        result = subprocess.run(command, input=b"", capture_output=True, check=False)
        if result.returncode == 0 and (prefix / "bin/nomad").exists():
            binary.symlink_to(prefix / "bin/nomad")
            return True
        report(f"{tool} failed: {result.stderr.decode(errors='replace').strip()[-300:]}")
    return False


def _download(releases: str, binary: Path) -> None:
    def fetch(name: str) -> bytes:
        with urllib.request.urlopen(f"{releases}/{VERSION}/{name}", timeout=60) as response:
            return bytes(response.read())

    machine = platform.machine()
    name = f"nomad_{VERSION}_linux_{_ARCHITECTURES.get(machine, machine)}.zip"
    sums = fetch(f"nomad_{VERSION}_SHA256SUMS").decode(errors="replace")
    archive = fetch(name)
    if [hashlib.sha256(archive).hexdigest(), name] not in map(str.split, sums.splitlines()):
        raise RefusedError(
            f"{name} does not match its published checksum, and was thrown away. "
            "Try again, or put a `nomad` binary on PATH"
        )
    draft = binary.with_name("download")
    draft.write_bytes(zipfile.ZipFile(io.BytesIO(archive)).read("nomad"))
    draft.chmod(0o755)
    draft.replace(binary)
