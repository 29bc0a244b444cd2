"""The plugin's log: JSON lines on stderr, which Nomad copies into its own at their level."""

import json
import logging
import sys
from datetime import datetime, timezone

from nomad_gpu.text import printable

_LEVELS = {logging.DEBUG: "debug", logging.INFO: "info", logging.WARNING: "warn"}
_LONGEST_TEXT = 4000  # Nomad cuts a longer line into pieces that are no longer JSON


class _NomadFormatter(logging.Formatter):
    """A formatter that writes each record as one line of JSON, with the keys that Nomad reads."""

    def format(self, record: logging.LogRecord) -> str:
        # The agent panics unless these three are strings.
        at = datetime.fromtimestamp(record.created, timezone.utc)
        line = {
            "@level": _LEVELS.get(record.levelno, "error"),
            "@message": printable(record.getMessage())[:_LONGEST_TEXT],
            "@timestamp": at.isoformat(timespec="microseconds"),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)[-_LONGEST_TEXT:]
        return json.dumps(line)


def log_to_nomad() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_NomadFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("nomad_gpu").setLevel(logging.INFO)
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # it warns of every retry
    logging.raiseExceptions = False  # stderr breaks when the agent dies
