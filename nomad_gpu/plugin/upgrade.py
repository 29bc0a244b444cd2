"""Says when to make way for a newly installed version.

Nomad launches a plugin that exits again, but gives up for good if that launch fails.
"""

import logging
import sys
import time
from contextlib import suppress
from pathlib import Path

from nomad_gpu import installation

log = logging.getLogger(__name__)

_QUIET = 2.0


def await_successor() -> None:
    """Returns once the files have stopped changing, and the plugin in them loads."""
    said = ""
    while True:
        before = _files()
        time.sleep(_QUIET)
        if before != _files():
            continue
        works, answer = installation.try_plugin(sys.executable)
        if works and before == _files():
            log.info("exiting, so that Nomad starts the newly installed version %s", answer)
            return
        if not works and answer != said:
            said = answer
            log.warning("serving on, as the newly installed files do not load: %s", answer)


def _files() -> dict[Path, int]:
    found = {}
    with suppress(OSError):
        for path in Path(installation.__file__).parent.rglob("*.py"):
            found[path] = path.stat().st_mtime_ns
    return found
