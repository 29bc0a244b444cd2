"""Programs from the distribution's packages, which are unpacked into the cache folder.

Installing a package would need root, and would start its server.
"""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from nomad_gpu.sim.nomad.binary import cache_folder, cache_lock


def unpacked(program, *packages, with_dependencies=False):
    """The folder that has the files of these packages, laid out as they would be under /."""
    root = cache_folder() / program
    with cache_lock():
        if not root.exists():
            assert shutil.which("apt-get"), f"the tests need `{program}` on PATH"
            _unpack(packages, root, with_dependencies)
    return root


def _unpack(packages, root, with_dependencies):
    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        Path(folder, "lists/partial").mkdir(parents=True)
        apt = ["apt-get", "-qq", f"-oDir::State::lists={folder}/lists", f"-oDir::Cache={folder}"]
        subprocess.run([*apt, "update"], check=False)  # another source may fail
        if with_dependencies:  # those that this machine lacks
            trial = [*apt, "install", "--simulate", "--no-install-recommends", *packages]
            plan = subprocess.check_output(trial, text=True)
            packages = {*packages, *re.findall(r"^Inst (\S+)", plan, re.MULTILINE)}
        subprocess.run([*apt, "download", *packages], cwd=folder, check=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, "root"], cwd=folder, check=True)
        Path(folder, "root").rename(root)
