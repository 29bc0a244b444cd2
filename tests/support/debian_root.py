"""A minimal Debian system in a folder, in which packages are installed and a Nomad client runs."""

import shlex
import shutil
import subprocess
import tempfile

from nomad_gpu.sim.nomad.binary import cache_folder, cache_lock

# The mounts are in a namespace of the command's own, so none outlasts it.
_ENTER = """#!/bin/sh
exec unshare --mount --propagation private sh -ec '
  for folder in /proc /sys /dev {temporary}; do
    mkdir -p "$0$folder"
    mount --rbind "$folder" "$0$folder"
  done
  exec chroot "$0" {program} "$@"' {root} "$@"
"""


def _bootstrapped(packages):
    root = cache_folder() / "-".join(["debian-12", *packages])
    with cache_lock():
        if not root.exists():
            draft = root.with_name("debian-draft")
            shutil.rmtree(draft, ignore_errors=True)
            included = [f"--include={','.join(packages)}"] if packages else []
            command = ["debootstrap", "--variant=minbase", *included, "bookworm", draft]
            subprocess.run(["unshare", "--mount", *command], check=True)
            draft.rename(root)
    return root


class DebianRoot:
    """A fresh copy of Debian 12 with only these extra packages. It shares the temporary folder."""

    def __init__(self, folder, packages=()):
        self.folder = folder
        self.env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"}
        subprocess.run(["cp", "-a", _bootstrapped(packages), folder], check=True)
        self._enter = self.wrapper("env")

    def __truediv__(self, path):
        return self.folder / path

    def wrapper(self, program):
        """A script outside the root that runs this program inside it."""
        script = self.folder.with_name(f"{self.folder.name}-{program}")
        places = {"root": shlex.quote(str(self.folder)), "temporary": tempfile.gettempdir()}
        script.write_text(_ENTER.format(program=program, **places))
        script.chmod(0o755)
        return script

    def run(self, *command, status=0):
        """What the command printed, on either stream."""
        result = subprocess.run(
            [self._enter, *map(str, command)],
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert "Traceback" not in result.stdout, result.stdout
        assert status in (None, result.returncode), result.stdout
        return result.stdout

    def host(self, cluster, client):
        """Makes this the machine of a client that has not started, and has no plugin yet."""
        shutil.copy(cluster.nomad, self / "usr/local/bin/nomad")
        (self / "etc/nomad.d").symlink_to(client.config_dir)
        (client.plugin_dir / client.label).unlink()
        client.nomad = self.wrapper("nomad")
        own = {name: value for name, value in client.env.items() if name.startswith("NOMAD_")}
        client.env = self.env = self.env | own
