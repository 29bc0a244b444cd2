"""Checks the running plugin and agent, and what the servers make of them."""

import time
from collections.abc import Iterator

from nomad_gpu import __version__
from nomad_gpu.cluster.remote import paths
from nomad_gpu.core.allocations import Grant, nomad_command
from nomad_gpu.core.mig.stranded import stranded
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.records import Observed, PluginStatus
from nomad_gpu.errors import ForbiddenError, NomadError
from nomad_gpu.nomad import acl, releases, token
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.text import plural, timestamp
from nomad_gpu.waiting import wait_for
from nomad_gpu.workflows.doctor.check import Check, Result, failed, warned
from nomad_gpu.workflows.local_node import LocalNode

_SERVER_WAIT = 15.0  # a change takes 5 to 10 s to reach them
_RESTART = "run `systemctl restart nomad`, and look for device_mgr in its log"
_ADDRESS = "set the nomad block that `nomad-gpu install` prints"


def check_running(
    local: LocalNode, observed: Observed, status: PluginStatus | None, complete: bool
) -> Iterator[Check]:
    """Checks the agent and its plugin. `complete` says that the driver answered for every GPU."""
    try:
        node = NomadNode(local.http)
        if observed.cards:
            node.prove(observed.uuids_of(observed.gpus))
    except NomadError as error:
        if status is None and error.connection_refused:
            finding = f"no agent answers at {local.http.address}, and the plugin is not running"
            fix = f"start Nomad, or wait if it is still starting; if it is up, {_ADDRESS}"
            yield Check("agent", Result.FAIL, finding, fix)
        else:
            yield _plugin(local, status, agent_is_up=error.status is not None)
            yield failed("api", error.problem, _ADDRESS)
        return
    yield _plugin(local, status, agent_is_up=True)
    yield Check("api", Result.OK, f"{local.http.address} is this node's agent, {node.id[:8]}")
    for problem in filter(None, [node.lost_batch_problem, releases.exec_problem(node.version)]):
        yield warned("nomad", problem)
    if node.lost_batch_problem and local.config.has_on_demand:
        finding = "no batch job is preempted or turned away here, so a sweep keeps its devices"
        yield Check("nomad", Result.WARN, finding, "upgrade this client to Nomad 1.10.3 or newer")
    try:
        yield _token(local, node, status)
        yield from _servers(local, node, observed, wait=status is not None)
        yield from _stranded_allocations(local, node, observed, complete)
    except NomadError as error:
        yield failed("api", error.problem, "check that the agent reaches its servers")


def _plugin(local: LocalNode, status: PluginStatus | None, agent_is_up: bool) -> Check:
    if not local.config.enabled:
        return Check("plugin", Result.SKIP, "it is turned off")
    if status is None:
        finding = f"it is not running with state_dir {local.store.folder}"
        return Check("plugin", Result.FAIL if agent_is_up else Result.WARN, finding, _RESTART)
    if status.version != __version__:
        finding = f"version {status.version} is running, and this is {__version__}"
        return Check("plugin", Result.WARN, finding, _RESTART)
    return Check("plugin", Result.OK, f"it is running, as pid {status.pid}")


def _token(local: LocalNode, node: NomadNode, status: PluginStatus | None) -> Check:
    config, rules = local.config, acl.policies(local.http)
    writes_nodes = config.mig_from_meta or config.on_mig_change == "drain_node"
    command = "nomad-gpu policy --node-write" if writes_nodes else "nomad-gpu policy"
    fix = f"run `{command} | nomad acl policy apply nomad-gpu -`, "
    fix += f"and put a token that has it in {local.http.token.file or 'nomad.token_file'}"
    try:
        acl.require_every_namespace(local.http)
    except NomadError as error:
        return Check("token", Result.FAIL, error.cause, fix)
    if rules is not None and (barred := acl.cannot_stop_in(rules)):
        return Check("token", Result.FAIL, f"it cannot stop allocations in {barred[0]}", fix)
    if rules is not None and writes_nodes and not acl.may_write_nodes(rules):
        return Check("token", Result.FAIL, "it lacks node:write, which this config needs", fix)
    if config.remote_control and not _may_listen(local, node):
        return Check("token", Result.FAIL, "it lacks the variables that remote_control needs", fix)
    if status and status.api_problem:
        finding = f"the API works from this shell, but the plugin says: {status.api_problem}"
        fix = f"the plugin does not have this shell's NOMAD_* variables: {_ADDRESS}"
        return Check("token", Result.FAIL, finding, fix)
    may = "do anything" if rules is None else "see and stop every allocation"
    life = token.lifetime(local.http)
    if life and (warning := life.warning(time.time())):
        return warned("token", warning)
    until = f", until {timestamp(life.end)}" if life else ""
    return Check("token", Result.OK, f"the plugin may {may}{until}")


def _may_listen(local: LocalNode, node: NomadNode) -> bool:
    try:
        for path in (
            paths.doorbell(node.id),
            paths.request(node.id, "-"),
            paths.reply("-", node.id),
        ):
            Variables(local.http).read(path)
    except ForbiddenError:
        return False
    return True


def _servers(local: LocalNode, node: NomadNode, observed: Observed, wait: bool) -> Iterator[Check]:
    if wait:
        wait_for(lambda: node.view().health() == _expected(local, observed), _SERVER_WAIT, 0.5)
    view, expected = node.view(), _expected(local, observed)
    listed = view.health()
    if listed != expected:
        ids = {grant.id for grant, _ in listed.items() ^ expected.items()}
        finding = (
            f"they list {_counted(listed)}, where this config and these GPUs give "
            f"{_counted(expected)}; {min(ids)} is among those that differ"
        )
        fix = "restart Nomad if the config has changed, or else look for RPC errors in its log"
        yield Check("servers", Result.FAIL, finding, fix)
    else:
        yield Check("servers", Result.OK, f"they list what the plugin sees: {_counted(listed)}")
    if view.SchedulingEligibility != "eligible":
        undo = "drain -disable" if view.DrainStrategy else "eligibility -enable"
        fix = f"run `nomad node {undo} {node.id[:8]}`"
        yield Check("servers", Result.WARN, "they place no work on this node", fix)


def _stranded_allocations(
    local: LocalNode, node: NomadNode, observed: Observed, complete: bool
) -> Iterator[Check]:
    allocations, intent = node.allocations(), local.store.read_intent()
    evidence = stranded(allocations, observed, intent, local.config, complete)
    for each in (each for each in allocations if each.id in evidence):
        finding = f"{each} has lost its device: {evidence[each.id]}"
        fix = f"run `{nomad_command('alloc stop', each.namespace, each.id)}` to have it replaced"
        yield Check("jobs", Result.FAIL, finding, fix)


def _expected(local: LocalNode, observed: Observed) -> dict[Grant, bool]:
    if not local.config.enabled:
        return {}
    if local.store.read_status():  # what the plugin offers can change while we wait
        stored = local.store.read_observed()
        observed = stored if stored.devices == observed.devices else observed
    return build_inventory(observed, local.config, local.store.read_intent()).health


def _counted(health: dict[Grant, bool]) -> str:
    return f"{plural(len(health), 'id')}, {sum(health.values())} in service"
