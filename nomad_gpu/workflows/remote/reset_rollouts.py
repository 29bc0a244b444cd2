"""Remembers an unfinished rollout of resets, so that running it again resets no GPU twice.

Every other command can tell from a node itself that it is done.
"""

import hashlib
import secrets
from contextlib import suppress

import msgspec

from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.remote import paths
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.messages import Id
from nomad_gpu.core.selection import words_of
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.variables import Variables, decoded

_KEPT = 24 * 3600.0


class _Unfinished(msgspec.Struct):
    """A rollout that has begun."""

    id: Id


class RolloutRecord:
    """The id of a rollout: that of an unfinished one for the same GPUs and nodes, or a new one."""

    def __init__(
        self, variables: Variables, command: Command, targets: Targets, node_count: int
    ) -> None:
        typed = [sorted(words_of(command.gpus)), sorted(targets.nodes), sorted(targets.node_pools)]
        self._path = paths.ROLLOUTS + hashlib.sha256(msgspec.json.encode(typed)).hexdigest()[:16]
        self._variables = variables
        self._is_kept = command.action is Action.RESET and node_count > 1
        self.id = secrets.token_hex(8)
        document = variables.read(self._path) if self._is_kept else None
        earlier = decoded(document, _Unfinished)
        if document and earlier:
            age = variables.leaders_time(f"{self._path}-{self.id}") - document.written_at
            if age < _KEPT:
                self.id = earlier.id

    def begin(self) -> None:
        if self._is_kept:
            self._variables.write(self._path, _Unfinished(self.id))

    def finish(self) -> None:
        with suppress(NomadError):  # it lapses by itself
            if self._is_kept:
                self._variables.delete(self._path)
