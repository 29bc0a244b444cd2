"""The bundle's share/licenses folder, which has the licence of everything that is bundled."""

import json
import shutil
from importlib.metadata import Distribution, distributions
from itertools import takewhile
from pathlib import Path
from typing import Any

from locks import BUNDLED
from tools import BuildError

_GCC_LIBRARIES = {"libgcc": "gcc-libs", "libstdcxx": "libstdc++"}  # with their licences' folders
_INTRODUCTION = """\
nomad-gpu is bundled with the software below. Each one's licence is in the folder of its name.
The source of a conda-forge package is named in that package's recipe, and a wheel's is on PyPI.

"""


def collect(conda: Path, site_packages: Path, folder: Path) -> None:
    records = [json.loads(path.read_text()) for path in conda.glob("conda-meta/*.json")]
    packages = {record["name"]: record for record in records}
    lines = []
    for name in sorted(BUNDLED):
        package = packages[name]
        if name in _GCC_LIBRARIES:  # each has only its exception to the GPL
            shutil.copytree(conda / "share/licenses" / _GCC_LIBRARIES[name], folder / name)
            shutil.copy(_licences_of(packages["readline"]) / "COPYING", folder / name)
        else:
            shutil.copytree(_licences_of(package), folder / name)
        lines.append(f"{name} {package['version']}, build {package['build']} of conda-forge\n")
    for wheel in sorted(distributions(path=[str(site_packages)]), key=lambda each: each.name):
        (folder / wheel.name).mkdir()
        for name, text in _licence_texts(wheel, site_packages).items():
            (folder / wheel.name / name).write_bytes(text)
        lines.append(f"{wheel.name} {wheel.version}, from PyPI\n")
    (folder / "README").write_text(_INTRODUCTION + "".join(lines))


def _licences_of(package: dict[str, Any]) -> Path:
    return Path(package["extracted_package_dir"], "info/licenses")


def _licence_texts(wheel: Distribution, site_packages: Path) -> dict[str, bytes]:
    if wheel.name == "nvidia-ml-py":  # its licence is the comment that opens its one module
        lines = (site_packages / "pynvml.py").read_bytes().splitlines(keepends=True)
        comment = list(takewhile(lambda line: line.startswith(b"#"), lines))
        return {"LICENSE": b"".join(comment)}
    texts = {
        file.name: file.read_binary()
        for file in wheel.files or []
        if file.name.upper().startswith(("LICEN", "COPYING", "NOTICE"))
    }
    if not texts:
        raise BuildError(f"{wheel.name} has no licence file. Say where it is in {__file__}")
    return texts
