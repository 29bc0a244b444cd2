"""The wait, after an upgrade, until it is safe to exit in favour of the new version.

Nomad launches a plugin that exits again, but gives up for good if that launch fails.
"""

import logging
import sys
import time
from contextlib import suppress
from pathlib import Path

from nomad_gpu import installation

log = logging.getLogger(__name__)

_SETTLING_TIME = 2.0


def await_new_version() -> None:
    """Returns once the files have stopped changing, and the plugin in them loads."""
    last_warning = ""
    while True:
        before = _files()
        time.sleep(_SETTLING_TIME)
        if before != _files():
            continue
        works, answer = installation.try_plugin(sys.executable)
        if works and before == _files():
            log.info("exiting, so that Nomad starts the newly installed version %s", answer)
            return
        if not works and answer != last_warning:
            last_warning = answer
            log.warning(
                "this version keeps running, as the newly installed files do not load: %s", answer
            )


def _files() -> dict[Path, int]:
    """When each module last changed. An upgrade can replace the libraries and Python itself."""
    found = {}
    for folder in {Path(installation.__file__).parent, *map(Path, sys.path)}:
        with suppress(OSError):
            for path in folder.rglob("*.py"):
                found[path] = path.stat().st_ctime_ns  # dpkg and rpm set the other times
    return found
