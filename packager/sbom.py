"""The bundle's software bill of materials (SBOM), which syft writes as SPDX JSON.

syft does not recognise conda-forge's Python or its libraries by their files. So the bundle keeps
conda's record of each, where syft and any scanner of an installed node look for them.
"""

import json
import platform
from pathlib import Path

from locks import BUNDLED, syft_lock
from tools import PACKAGER, VERSION, BuildError, micromamba_create, run

PLACE = "share/sbom.spdx.json"  # in a bundle
# The rest of a record names folders of the build machine, and files that are not bundled.
_RECORD_KEYS = ["name", "version", "build", "build_number", "subdir", "license", "sha256"]


def install_syft(work: Path) -> Path:
    """The locked syft for this machine. It only reads a bundle, so it serves both architectures."""
    prefix, arch = work / "syft", platform.machine()
    micromamba_create(prefix, arch, "--no-deps", "--file", syft_lock(arch))
    return prefix / "bin/syft"


def write(syft: Path, conda: Path, bundle: Path) -> None:
    """Adds the SBOM to a bundle that is otherwise whole, and whose Python came from `conda`."""
    _copy_records(conda, bundle / "runtime/conda-meta")
    subject = ["--source-name", "nomad-gpu", "--source-version", VERSION]
    options = ["--config", str(PACKAGER / "syft.yaml"), "--output", "spdx-json", *subject]
    document = run(syft, "scan", f"dir:{bundle}", *options)
    listed = {package["name"] for package in json.loads(document)["packages"]}
    if missing := [name for name in BUNDLED if name not in listed]:
        raise BuildError(
            f"the SBOM lacks {', '.join(missing)}. "
            "Check packager/syft.yaml, and unset any variable that starts with SYFT_"
        )
    (bundle / PLACE).write_text(document)


def _copy_records(conda: Path, folder: Path) -> None:
    folder.mkdir()
    for path in conda.glob("conda-meta/*.json"):
        record = json.loads(path.read_text())
        if record["name"] in BUNDLED:
            kept = {key: record[key] for key in _RECORD_KEYS}
            (folder / path.name).write_text(json.dumps(kept, indent=2) + "\n")
