"""What a CDI spec gives to every container so that it can load the NVIDIA driver.

The fields have the names of the Container Device Interface, and are stored. They are only those
that every Podman with CDI reads, since it refuses a whole spec for one field that it does not know.
"""

import msgspec


class Mount(msgspec.Struct, omit_defaults=True):
    """One of the driver's files or folders."""

    hostPath: str
    containerPath: str
    options: list[str] = []
    type: str = ""


class Hook(msgspec.Struct, omit_defaults=True):
    """A program that runs as the container is made, for example to update its library cache."""

    hookName: str
    path: str
    args: list[str] = []
    env: list[str] = []
    timeout: int | None = None


class Edits(msgspec.Struct, omit_defaults=True):
    """A spec's `containerEdits`, without the /dev nodes and the groups that own them."""

    env: list[str] = []
    hooks: list[Hook] = []
    mounts: list[Mount] = []


class DriverEdits(msgspec.Struct):
    """The edits of the NVIDIA Container Toolkit's spec, and the file that they were read from."""

    source: str
    edits: Edits
