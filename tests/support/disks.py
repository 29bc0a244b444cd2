"""A folder on a disk that a test can fill or make read-only."""

import os
import subprocess
from contextlib import contextmanager, suppress

from nomad_gpu.sim.nomad.agent import wait_until


class SmallDisk:
    """A tmpfs in a cluster's folder, which the cluster unmounts. Each trouble gives its errno text.

    Only root can mount one. For another user, both troubles are a folder without write permission.
    """

    def __init__(self, folder):
        self._folder, self._is_mounted = folder, os.geteuid() == 0
        folder.mkdir(exist_ok=True)
        if self._is_mounted:
            mount = ["mount", "-t", "tmpfs", "-o", "size=1m,mode=755", "tmpfs", folder]
            subprocess.run(mount, check=True)

    def read_only(self):
        return self._remounted() if self._is_mounted else self._forbidden()

    def full(self):
        return self._filled() if self._is_mounted else self._forbidden()

    @contextmanager
    def _remounted(self):
        def remount(mode):  # it is refused while a file is open for writing
            return subprocess.run(["mount", "-o", f"remount,{mode}", self._folder]).returncode == 0

        wait_until("a read-only disk", lambda: remount("ro"))
        yield "Read-only file system"
        assert remount("rw")

    @contextmanager
    def _filled(self):
        filler = self._folder / "filler"
        with suppress(OSError):
            filler.write_bytes(bytes(2 * 1024 * 1024))
        yield "No space left on device"
        filler.unlink()

    @contextmanager
    def _forbidden(self):
        self._folder.chmod(0o555)
        try:
            yield "Permission denied"
        finally:
            self._folder.chmod(0o755)
