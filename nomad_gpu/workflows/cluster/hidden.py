"""Adds to the nodes the allocations that Nomad hides from a token for only some namespaces."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from nomad_gpu.cluster.node import Node
from nomad_gpu.core.held import FORMAT, HELD, Held, hidden_in
from nomad_gpu.errors import ForbiddenError, NomadError
from nomad_gpu.nomad.acl import USER_POLICY_FIX, sees_every_namespace
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.isolation import is_silence
from nomad_gpu.nomad.transport import KEPT_OPEN
from nomad_gpu.nomad.variables import Variables, decoded
from nomad_gpu.text import cut_short

_UNKNOWN = "the token cannot read every namespace, so it is not known which devices are free"


def with_hidden(
    http: NomadHttp, nodes: Sequence[Node], only_holders: bool = False
) -> tuple[list[Node], list[str]]:
    """The nodes with other teams' allocations, which have no names; and warnings.

    On a node that does not tell of them, each id without a holder is marked as `may_be_held`.
    With `only_holders`, allocations that have no device are left out.
    """
    if not nodes or sees_every_namespace(http):
        return list(nodes), []
    ready = [node for node in nodes if node.status == "ready" and node.device_groups]
    try:
        told = _read_all(Variables(http), ready)
        fix = "upgrade nomad-gpu there, or see what its log says of the plugin's own token"
    except ForbiddenError:
        told, fix = dict.fromkeys(ready), USER_POLICY_FIX
    filled = {node: _filled(node, held, only_holders) for node, held in told.items()}
    silent = cut_short(", ".join(node.name for node, held in told.items() if held is None))
    warnings = [f"{_UNKNOWN} on {silent}; {fix}"] if silent else []
    return [filled.get(node, node) for node in nodes], warnings


def _read_all(variables: Variables, nodes: Sequence[Node]) -> dict[Node, Held | None]:
    """What each node tells, if it does. Raises ForbiddenError if the token may not read that."""
    if nodes:  # whether or not that node tells, so that the advice is the first that is needed
        _read(variables, nodes[0])
    telling = [node for node in nodes if node.summary and node.summary.reports_held]
    with ThreadPoolExecutor(KEPT_OPEN) as pool:
        told = dict(zip(telling, pool.map(partial(_read, variables), telling), strict=True))
    return {node: told.get(node) for node in nodes}


def _read(variables: Variables, node: Node) -> Held | None:
    """One node's message, or None if it cannot be read."""
    try:
        document = variables.read(HELD + node.id, stale=True)
    except NomadError as error:
        if isinstance(error, ForbiddenError) or is_silence(error):
            raise
        return None
    held = decoded(document, Held) if document else Held(FORMAT)
    return held if held and held.format == FORMAT else None


def _filled(node: Node, held: Held | None, only_holders: bool) -> Node:
    if held is None:
        return node.with_ids(lambda _, each: replace(each, may_be_held=not each.holder))
    hidden = hidden_in(held, node.allocations, node.id)
    return node.running([*node.allocations, *(a for a in hidden if a.grants or not only_holders)])
