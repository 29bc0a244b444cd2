"""The files that are made of a bundle: a tarball, a deb, an rpm and a copy of its SBOM."""

import hashlib
import os
import shutil
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import sbom
from tools import NFPM_ARCHITECTURES, PACKAGER, VERSION, BuildError, announce, run

FORMATS = {"tar": "tar.gz", "deb": "deb", "rpm": "rpm"}  # with the ends of their files' names
_NFPM_VERSION = "v2.48.0"  # Go checks the module against its public database of hashes


def write(kind: str, bundle: Path, arch: str, release: int, output: Path) -> Path:
    """Packs the bundle."""
    name = _name(arch, release)
    target = output / f"{name}.{FORMATS[kind]}"
    with tempfile.TemporaryDirectory(dir=output) as folder:  # so a failure leaves no half of a file
        draft = Path(folder, target.name).absolute()
        if kind == "tar":
            with tarfile.open(draft, "w:gz", compresslevel=6) as archive:
                archive.add(bundle, name, filter=_owned_by_root)
        else:
            env = {"BUNDLE": str(bundle), "ARCH": NFPM_ARCHITECTURES[arch]}
            env |= {"VERSION": VERSION, "RELEASE": str(release)}
            options = ["--packager", kind, "--target", str(draft)]
            run(find_nfpm(), "package", *options, cwd=PACKAGER, env=env)
        draft.replace(target)
    return target


def copy_sbom(bundle: Path, arch: str, release: int, output: Path) -> Path:
    """Puts the bundle's SBOM beside its packages, so that it can be read and attested as it is."""
    return shutil.copyfile(bundle / sbom.PLACE, output / f"{_name(arch, release)}.spdx.json")


def _name(arch: str, release: int) -> str:
    """A file's name, less its end. `release` counts a version's builds, and is left out if 1."""
    version = VERSION if release == 1 else f"{VERSION}-{release}"
    return f"nomad-gpu-{version}-linux-{arch}"


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    member.mtime = int(member.mtime)  # a fraction would need a header of its own for each file
    return member


def write_checksums(output: Path) -> None:
    """Writes SHA256SUMS for this version's files, in the form that `sha256sum --check` reads."""
    files = sorted(output.glob(f"nomad-gpu-{VERSION}-*"))
    lines = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files]
    (output / "SHA256SUMS").write_text("".join(lines))


@cache
def find_nfpm() -> Path:
    """The nfpm on PATH, or else one that Go builds into the cache."""
    if found := shutil.which("nfpm"):
        return Path(found).absolute()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = caches / f"nomad-gpu/nfpm-{_NFPM_VERSION}"
    if not (folder / "nfpm").exists():
        if not shutil.which("go"):
            raise BuildError(
                "a deb or an rpm is packed by nfpm, which is not on PATH. "
                "Install nfpm or Go, or give --format tar"
            )
        announce(f"Building nfpm {_NFPM_VERSION} with Go, into {folder}")
        module = f"github.com/goreleaser/nfpm/v2/cmd/nfpm@{_NFPM_VERSION}"
        run("go", "install", module, env={"GOBIN": str(folder)})
    return folder / "nfpm"
