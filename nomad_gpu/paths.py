"""Where this machine's files are. A simulated machine has its own root."""

import os
from pathlib import Path

SIMULATOR_VARIABLE = "NOMAD_GPU_SIMULATOR"


def simulator_folder() -> Path | None:
    folder = os.environ.get(SIMULATOR_VARIABLE)
    return Path(folder) if folder else None


def name_on_host(path: str) -> str:
    """As text, for the checks that run too often to pay for pathlib."""
    folder = os.environ.get(SIMULATOR_VARIABLE)
    return f"{folder}/root{path}" if folder else path


def on_host(path: str) -> Path:
    return Path(name_on_host(path))
