"""Tells the connections of the user who ran `nomad-gpu ui` from those of the machine's others."""

import os
from contextlib import suppress
from pathlib import Path

_NEAR_END, _FAR_END, _UID = 1, 2, 7  # among the columns of /proc/net/tcp


def is_callers(client_port: int, server_port: int) -> bool:
    """Whether a connection over loopback is of this user, of the one behind sudo, or of root."""
    # The kernel's list can skip a row that moves while it is read.
    owners = _owners(client_port, server_port) or _owners(client_port, server_port)
    return bool(owners) and owners <= {"0", str(os.getuid()), os.environ.get("SUDO_UID")}


def _owners(client_port: int, server_port: int) -> set[str]:
    """The user ids of the sockets that are connected from the one port to the other."""
    rows: list[list[str]] = []
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows += map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
    return {
        row[_UID]
        for row in rows
        if row[_NEAR_END].endswith(f":{client_port:04X}")
        and row[_FAR_END].endswith(f":{server_port:04X}")
    }
