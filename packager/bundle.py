"""The bundle: one folder that holds nomad-gpu, a Python, and every library but glibc.

bin/nomad-gpu    the command
runtime/         CPython from conda-forge, with nomad-gpu and its wheels in site-packages
share/           the manual, example jobs, monitoring rules, shell completions, licences and SBOM

Python is under runtime/ so that it does not mistake itself for a virtual environment that an
earlier release left in /opt/nomad-gpu. Nothing in a bundle is run during the build, so either
architecture can be built on the other.
"""

import platform
import shutil
import sys
from pathlib import Path

import licences
import sbom
from locks import LIBRARIES, PYTHON, conda_lock, wheel_lock
from tools import PACKAGER, REPOSITORY, announce, micromamba_create, pip_install, run

HOME = "/opt/nomad-gpu"
_STANDARD_LIBRARY = f"lib/python{PYTHON}"
_SHARED = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "SECURITY.md",
    "ansible",
    "docs",
    "example-jobs",
    "monitoring",
]

# The parts of Python that need a library which is not bundled, or that only developers use.
_UNUSED = [
    *["_curses*", "curses", "_sqlite3*", "sqlite3", "readline.*"],
    *["_tkinter*", "tkinter", "turtle*", "idlelib"],
    *["_test*", "_ctypes_test*", "_xxtestfuzz*", "xx*", "test"],
    *["config-3.*", "ensurepip", "venv", "pydoc_data", "*.orig", "site-packages", "__pycache__"],
]


def make_bundle(work: Path, arch: str, completions: Path, syft: Path) -> Path:
    folder = work / f"bundle-{arch}"
    conda, runtime = work / f"conda-{arch}", folder / "runtime"
    site_packages = runtime / _STANDARD_LIBRARY / "site-packages"
    announce(f"{arch}: installing Python and its libraries")
    # OpenSSL reads its settings from the folder that it is told of here, so that must be root's.
    options = ["--no-deps", "--no-pyc", "--always-copy", "--relocate-prefix", f"{HOME}/runtime"]
    micromamba_create(conda, arch, *options, "--file", conda_lock(arch))
    _copy_python(conda, runtime)
    announce(f"{arch}: installing nomad-gpu and its wheels")
    _install_plugin(site_packages, arch)
    _copy(PACKAGER / "files/sitecustomize.py", site_packages / "sitecustomize.py")
    _copy(PACKAGER / "files/nomad-gpu", folder / "bin/nomad-gpu")
    announce(f"{arch}: copying the manual and the licences")
    for name in _SHARED:
        _copy(REPOSITORY / name, folder / "share" / name)
    _copy(completions, folder / "share/completions")
    licences.collect(conda, site_packages, folder / "share/licenses")
    announce(f"{arch}: compiling the bytecode")
    _compile(runtime / _STANDARD_LIBRARY)
    announce(f"{arch}: writing the SBOM")
    sbom.write(syft, conda, folder)
    _set_modes(folder)
    return folder


def make_completions(work: Path) -> Path:
    """A folder with each shell's completion script, as the command itself prints it."""
    site_packages, folder = work / "for-completions", work / "completions"
    _install_plugin(site_packages, platform.machine())
    folder.mkdir()
    for shell in ("bash", "fish", "zsh"):
        command = [sys.executable, "-E", "-s", "-m", "nomad_gpu.cli", "completion", shell]
        (folder / f"nomad-gpu.{shell}").write_text(run(*command, cwd=site_packages))
    return folder


def _copy_python(conda: Path, runtime: Path) -> None:
    _copy(conda / f"bin/python{PYTHON}", runtime / "bin/python3")  # launchers outlive a version
    unused = shutil.ignore_patterns(*_UNUSED)
    shutil.copytree(conda / _STANDARD_LIBRARY, runtime / _STANDARD_LIBRARY, ignore=unused)
    for names in LIBRARIES.values():
        for name in names:
            _copy(conda / "lib" / name, runtime / "lib" / name)


def _install_plugin(site_packages: Path, arch: str) -> None:
    pip_install(site_packages, arch, "--require-hashes", "--requirement", wheel_lock(arch))
    shutil.rmtree(site_packages / "bin")  # the wheels' own commands
    _copy(REPOSITORY / "nomad_gpu", site_packages / "nomad_gpu")


def _copy(source: Path, target: Path) -> None:
    """Copies a file or a folder. The copy has a new time, by which the plugin sees an upgrade."""
    if source.is_dir():
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, target, ignore=caches, copy_function=shutil.copy)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)


def _compile(library: Path) -> None:
    """Writes bytecode that stays valid whatever times the files get, so none is written later."""
    options = ["-q", "-f", "-j0", "--invalidation-mode=checked-hash"]
    shown_as = f"{HOME}/runtime/{_STANDARD_LIBRARY}"
    run(sys.executable, "-I", "-m", "compileall", *options, "-d", shown_as, library)


def _set_modes(folder: Path) -> None:
    """Lets anyone read the bundle and only its owner change it, since Nomad runs it as root."""
    for path in folder.rglob("*"):
        runs = path.is_dir() or path.parent.name == "bin"
        path.chmod(0o755 if runs else 0o644)
