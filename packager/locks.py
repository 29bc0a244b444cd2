"""The lock files, which give the version and the SHA-256 hash of all that is bundled, and syft."""

import json
import platform
import sys
import tempfile
from pathlib import Path

import tomllib

from tools import PACKAGER, REPOSITORY, micromamba_create, pip_install

# Wheels are chosen for the Python that runs the build. So after changing this, lock twice.
PYTHON = "3.13"

# The conda-forge packages whose libraries are bundled, with the names under which they are loaded.
LIBRARIES = {
    "bzip2": ["libbz2.so.1.0"],
    "libexpat": ["libexpat.so.1"],
    "libffi": ["libffi.so.8"],
    "libgcc": ["libgcc_s.so.1"],
    "liblzma": ["liblzma.so.5"],
    "libmpdec": ["libmpdec.so.4"],
    "libstdcxx": ["libstdc++.so.6"],  # for grpcio
    "libuuid": ["libuuid.so.1"],
    "libzlib": ["libz.so.1"],
    "openssl": ["libcrypto.so.3", "libssl.so.3"],
}
BUNDLED = ["python", *LIBRARIES]
# These two are not bundled. The build runs pip, and readline has the text of the GPL, which
# GCC's libraries need and do not bring.
_FOR_THE_BUILD = ["pip", "readline"]
_HEADER = "# Written by `scripts/package --lock`.\n"


def conda_lock(arch: str) -> Path:
    return PACKAGER / f"locks/conda-{arch}.txt"


def wheel_lock(arch: str) -> Path:
    return PACKAGER / f"locks/wheels-{arch}.txt"


def syft_lock(arch: str) -> Path:
    """The lock for a build that runs on `arch`, whichever architectures it builds for."""
    return PACKAGER / f"locks/syft-{arch}.txt"


def renew(arch: str) -> None:
    """Locks the newest versions that the project allows."""
    with tempfile.TemporaryDirectory() as unused:
        conda = Path(unused, "conda")
        wanted = [f"python={PYTHON}", *LIBRARIES, *_FOR_THE_BUILD]
        found = {
            conda_lock(arch): _newest_conda_packages(conda, arch, wanted),
            wheel_lock(arch): _newest_wheels(Path(unused, "wheels"), arch),
        }
        if arch == platform.machine():
            found[syft_lock(arch)] = _newest_conda_packages(conda, arch, ["syft"])
    for lock, lines in found.items():
        lock.write_text(_HEADER + "".join(f"{line}\n" for line in sorted(lines, key=str.lower)))
        print(f"Wrote {lock}", file=sys.stderr)


def _newest_conda_packages(prefix: Path, arch: str, wanted: list[str]) -> list[str]:
    plan = micromamba_create(prefix, arch, "--dry-run", "--json", *wanted)
    names = [each.partition("=")[0] for each in wanted]
    return [
        "{name}=={version}={build}[sha256={sha256}]".format(**package)
        for package in json.loads(plan)["actions"]["LINK"]
        if package["name"] in names
    ]


def _newest_wheels(folder: Path, arch: str) -> list[str]:
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    report = pip_install(folder, arch, "--dry-run", "--report=-", *project["dependencies"])
    lines = []
    for wheel in json.loads(report)["install"]:
        name, version = wheel["metadata"]["name"], wheel["metadata"]["version"]
        digest = wheel["download_info"]["archive_info"]["hashes"]["sha256"]
        lines.append(f"{name}=={version} --hash=sha256:{digest}")
    return lines
