"""The paths of this machine's files. A simulated machine has its own root."""

import os
from pathlib import Path

SIMULATOR_VARIABLE = "NOMAD_GPU_SIMULATOR"


def simulator_folder() -> Path | None:
    folder = os.environ.get(SIMULATOR_VARIABLE)
    return Path(folder) if folder else None


def on_host(path: str) -> Path:
    """An absolute path of this machine, or the same path under the simulator's root."""
    return Path(name_on_host(path))


def name_on_host(path: str) -> str:
    """The path that `on_host` gives, as text.

    It is only for the checks that run twice a second, where pathlib would add 4% to idle CPU.
    """
    folder = os.environ.get(SIMULATOR_VARIABLE)
    return f"{folder}/root{path}" if folder else path
