"""The messages that an operator's machine and a node exchange through Nomad Variables.

A command takes two requests. The first asks for a plan, which changes nothing, and its reply has a
ticket. The second hands the ticket back, to have that plan carried out. The node keeps a ticket
only in memory, for TICKET_LIFE, and takes it once. So no request runs twice or late, whatever is
replayed or restarted, and whatever any clock says.

Fleets run mixed releases: give each new field a default, and rename none. A new value of an enum
needs a new FORMAT.
"""

from enum import Enum
from typing import Annotated

import msgspec

from nomad_gpu.cluster.remote.commands import Command
from nomad_gpu.cluster.remote.previews import Outcome, Preview

FORMAT = 1
TICKET_LIFE = 30.0
HEARTBEAT = 15.0  # a node that is at work writes its reply at least this often
LONGEST_OUTAGE = 600.0  # of the servers, that both ends wait out

Id = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}\\Z")]


class Envelope(msgspec.Struct, frozen=True):
    """The part of a request or a reply that every format has."""

    format: int
    serial: int  # it rises with each request that one command sends to a node


class RemoteRequest(Envelope, frozen=True, forbid_unknown_fields=True):
    """A request to one node. With a ticket it is to run, and without one only to plan."""

    command: Command
    sender: Annotated[str, msgspec.Meta(max_length=200)]  # as the sender gives it; not verified
    rollout: Id  # the same on each node, and for each try at an unfinished rollout of resets
    ticket: Id | None = None
    may_stop_more: bool = False  # than the plan named, as with --yes
    called_off: bool = False


class Stage(Enum):
    """How far a node has got with a request."""

    PLANNED = "planned"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    NO_MATCH = "no match"  # the layout is for none of its GPUs
    EXPIRED = "expired"  # the ticket was no good, so nothing ran


class Line(msgspec.Struct, frozen=True):
    """One line of a command's progress."""

    number: int
    text: str
    is_warning: bool = False
    quoted: tuple[str, ...] = ()  # the operators' own words in it, which are shown as they are


class Reply(Envelope, frozen=True):
    """A node's answer to the request of the same serial. It is written again as the work goes."""

    stage: Stage
    lines: tuple[Line, ...] = ()  # the latest
    error: str = ""
    preview: Preview | None = None
    ticket: str | None = None
    outcome: Outcome | None = None
    beat: int = 0  # so that each write differs from the last
