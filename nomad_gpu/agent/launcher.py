"""The file in Nomad's plugin_dir: a shell script that starts the plugin with this interpreter."""

import os
import shlex
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nomad_gpu.errors import RefusedError
from nomad_gpu.installation import try_plugin

DEFAULT_NAME = "nomad-gpu"
HASHICORP_NAME = "nomad-device-nvidia"
_HEADER = "#!/bin/sh\n# Written by `nomad-gpu install`. Nomad runs it as a device plugin.\n"
_LIST = Path(sys.prefix, "launchers")  # only the deb and the rpm make this file


@dataclass(frozen=True)
class Installed:
    """The outcome of `install`, with the copy of any other program's file that it replaced."""

    path: Path
    changed: bool
    saved_copy: Path | None = None


def is_launcher(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_HEADER)) == _HEADER.encode()
    except OSError:
        return False


def saved_folder(plugin_dir: Path) -> Path:
    """The folder for replaced files. Nomad would try to load a copy kept inside plugin_dir."""
    plugin_dir = plugin_dir.resolve()
    return plugin_dir.with_name(f"{plugin_dir.name}.saved")


def saved_copy_of(path: Path) -> Path | None:
    copy = saved_folder(path.parent) / path.name
    return copy if os.path.lexists(copy) else None


def launchers_in(plugin_dir: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(path for path in plugin_dir.iterdir() if path.is_file() and is_launcher(path))
    return []


def interpreter_of(launcher: Path) -> str | None:
    with suppress(OSError, ValueError):
        words = shlex.split(os.fsdecode(launcher.read_bytes()), comments=True)
        return words[words.index("exec") + 1]
    return None


def listed() -> list[Path]:
    """The launchers that were ever installed from this deb or rpm."""
    with suppress(OSError):
        return [Path(os.fsdecode(line)) for line in _LIST.read_bytes().splitlines()]
    return []


def add_to_list(path: Path) -> None:
    """Lets the deb or the rpm find this launcher before it is removed."""
    if os.access(_LIST, os.W_OK) and path not in listed():
        with _LIST.open("ab") as file:
            file.write(os.fsencode(path) + b"\n")


def install(plugin_dir: Path, name: str = DEFAULT_NAME, force: bool = False) -> Installed:
    path = plugin_dir.absolute() / name
    # -I: the agent's working folder and PYTHON* variables must not choose what root runs.
    # A malloc arena for each thread would only cost memory.
    command = f"MALLOC_ARENA_MAX=1 exec {shlex.quote(sys.executable)} -I -m nomad_gpu.plugin"
    script = os.fsencode(f"{_HEADER}{command}\n")
    _check_interpreter()
    try:
        if path.is_dir():
            raise RefusedError(f"{path} is a folder", fix="remove it, or choose another --name")
        foreign = os.path.lexists(path) and not is_launcher(path)
        if foreign and not force:
            raise RefusedError(
                f"{path} is another program's file",
                fix=f"add --force to replace it and keep a copy in {saved_folder(plugin_dir)}",
            )
        if not foreign and os.access(path, os.X_OK) and path.read_bytes() == script:
            return Installed(path, changed=False)
        plugin_dir.mkdir(parents=True, exist_ok=True)
        saved_copy = _save_copy(path) if foreign else None
        _replace(path, script)
    except OSError as error:
        fix = "run as root" if isinstance(error, PermissionError) else "check --plugin-dir"
        raise RefusedError(
            f"cannot write {error.filename or path}: {error.strerror}", fix=fix
        ) from None
    return Installed(path, changed=True, saved_copy=saved_copy)


def uninstall(path: Path) -> Path | None:
    """Put back the file that the launcher replaced, and say from where; or else remove it."""
    saved = saved_copy_of(path)
    try:
        if saved is None:
            path.unlink()
            return None
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(shutil.copy2(saved, folder, follow_symlinks=False)).replace(path)
        saved.unlink()
    except OSError as error:
        raise RefusedError(f"cannot replace {path}: {error.strerror}", fix="run as root") from None
    with suppress(OSError):  # older copies may still be in it
        saved.parent.rmdir()
    return saved


@cache
def _check_interpreter() -> None:
    works, cause = try_plugin(sys.executable)
    if not works:
        raise RefusedError(
            f"{sys.executable} cannot start the plugin without this shell's environment ({cause})",
            fix="use a package of nomad-gpu or a virtual environment, and run install from there",
        )


def _save_copy(path: Path) -> Path:
    folder = saved_folder(path.parent)
    folder.mkdir(exist_ok=True)
    copy = folder / path.name
    if os.path.lexists(copy):  # the newest copy has the plain name, and none is overwritten
        older = (folder / f"{path.name}.{number}" for number in range(1, sys.maxsize))
        copy.rename(next(name for name in older if not os.path.lexists(name)))
    if path.is_symlink():
        copy.symlink_to(path.resolve())
    else:
        shutil.copy2(path, copy)
    return copy


def _replace(path: Path, script: bytes) -> None:
    """Put the script in place by a rename, which works while the old file is running."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(script)
        draft.chmod(0o755)
        draft.replace(path)
