"""Where this machine's files are. A simulated machine has its own root."""

import os
from pathlib import Path

SIMULATOR_VARIABLE = "NOMAD_GPU_SIMULATOR"


def simulator_folder() -> Path | None:
    folder = os.environ.get(SIMULATOR_VARIABLE)
    return Path(folder) if folder else None


def host_name(path: str) -> str:
    folder = os.environ.get(SIMULATOR_VARIABLE)
    return f"{folder}/root{path}" if folder else path


def on_host(path: str) -> Path:
    return Path(host_name(path))
