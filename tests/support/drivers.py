"""What the exec and container drivers need, without a registry or a full chroot."""

import io
import os
import tarfile
from pathlib import Path

import pytest

from support.processes import shell_files


def shell_archive():
    """A shell made from this host's files, so that no registry is needed."""
    archive, files = io.BytesIO(), shell_files()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        # Docker 20.10 closes a folder that the archive only implies to every user but root.
        for folder in sorted({each for inside in files.values() for each in Path(inside).parents}):
            entry = tarfile.TarInfo(f".{folder}")
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(entry)
        for source, inside in files.items():
            tar.add(source, inside)
    return archive.getvalue()


def with_exec():
    options = {"driver.allowlist": "raw_exec,exec"}
    users = {"/etc/passwd": "/etc/passwd"}  # Nomad 1.7 looks "nobody" up inside
    return {"client": {"options": options, "chroot_env": shell_files() | users}}


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="Nomad's exec driver needs root")
