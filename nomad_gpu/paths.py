"""Where this machine's files are. A simulated machine has its own root."""

import os
from pathlib import Path

SIMULATOR_VARIABLE = "NOMAD_GPU_SIMULATOR"


def simulator_folder() -> Path | None:
    folder = os.environ.get(SIMULATOR_VARIABLE)
    return Path(folder) if folder else None


def on_host(path: str) -> Path:
    folder = simulator_folder()
    return folder / "root" / path.lstrip("/") if folder else Path(path)
