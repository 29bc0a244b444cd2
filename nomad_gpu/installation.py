"""The installed files: whether they are the ones that this process loaded, and whether they work.

Child processes load the files as they are now, so after an upgrade none may be started.
"""

import os

_MARK = os.path.join(os.path.dirname(__file__), "__init__.py")  # every install writes it anew


def stamp() -> tuple[int, int] | None:
    """A value that every install changes, or None once nomad-gpu has been removed."""
    try:
        stat = os.stat(_MARK)
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns


LOADED = stamp()


def is_replaced() -> bool:
    return stamp() != LOADED


def check_not_replaced() -> None:
    """Raises after an upgrade, since a late import would load another version's modules.

    The plugin imports late whatever an idle node does not need, to save its memory.
    """
    if is_replaced():
        raise ImportError("nomad-gpu has been upgraded since this process started")


def try_plugin(python: str) -> tuple[bool, str]:
    """Whether the plugin loads as under systemd, and its version or the reason why not."""
    import subprocess

    try:
        result = subprocess.run(
            [python, "-I", "-m", "nomad_gpu.plugin", "--check"],
            env={},
            cwd="/",
            input="",
            capture_output=True,
            errors="replace",
            timeout=60,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False, "it does not load within 60 s"
    except OSError as error:
        return False, str(error.strerror)
    said = result.stderr if result.returncode else result.stdout
    return result.returncode == 0, said.strip().rpartition("\n")[2]
