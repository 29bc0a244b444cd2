"""The `queue` command, which lists the jobs that wait for GPUs, and what is done about each."""

import shlex

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import print_json, say, say_all, warn
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.cluster.job import Ask, Constraint, DeviceRequest
from nomad_gpu.cluster.scheduling.constraints import ATTRIBUTE, EQUALS, MIG_PROFILE
from nomad_gpu.core.on_demand.messages import Note, State
from nomad_gpu.nomad.acl import hidden_allocations
from nomad_gpu.text import age, cut_short, timestamp
from nomad_gpu.workflows.cluster.board import read_queue_and_plans

_STYLES = {State.MAKING: "green", State.UNSUITED: "red", State.BACKED_OFF: "red"}


@click.command()
@json_option
@pass_context
def queue(context: Context, as_json: bool) -> None:
    """List the task groups that wait for GPUs: what each needs, and what is being done about it.

    They are in the order in which on-demand GPUs serve them: by priority, and then by age. It
    works wherever NOMAD_ADDR and NOMAD_TOKEN reach the cluster.

    \b
    Examples:
      nomad-gpu queue
      nomad-gpu queue --json
    """
    found = read_queue_and_plans(context.viewer)
    warnings = [str(found.planner.problem)] if found.planner.problem else []
    warnings += map(str, found.unjudged)
    if hidden_allocations(context.viewer):
        warnings.append("the token cannot read every namespace, so more jobs may be waiting")
    if as_json:
        planner = found.planner.board.node if found.planner.board else None
        waiting = [_as_json(*entry) for entry in found.entries]
        unjudged = [
            {"namespace": each.namespace, "job": each.job, "status": str(each.problem)}
            for each in found.unjudged
        ]
        print_json(
            {"planner": planner, "waiting": waiting, "unjudged": unjudged, "warnings": warnings}
        )
        return
    if found.entries:
        rows = [_as_row(*entry, found.now) for entry in found.entries]
        say_all(table(rows, to_spill=["NEEDS", "GROUP", "JOB"]))
    elif not found.unjudged:
        say("No job is waiting for a GPU.")
    for warning in warnings:
        warn(warning)


def _as_row(ask: Ask, note: Note, now: float) -> Row:
    cells = {
        "JOB": ask.job.name,
        "GROUP": ask.group.name,
        "PRIORITY": str(ask.job.priority),
        "QUEUED": str(ask.count),
        "WAITED": age(now - note.since),
        "NEEDS": cut_short(" + ".join(map(_need, ask.group.requests))),
        "STATUS": _status(note),
    }
    return Row(cells, _STYLES.get(note.state, "yellow"))


def _status(note: Note) -> str:
    """The planner's word. Where that cannot say what to do, it points to `explain`."""
    if note.fix or note.state not in (State.UNSUITED, State.BACKED_OFF, State.UNPLANNED):
        return str(note)
    namespace = [] if note.namespace == "default" else ["--namespace", note.namespace]
    return f"{note}; see `{shlex.join(['nomad-gpu', 'explain', note.job, *namespace])}`"


def _need(request: DeviceRequest) -> str:
    """Such as `2 gpu-mig (memory >= 20 GiB)`."""
    rules = ", ".join(map(_rule, request.constraints))
    need = f"{request.count} {request.name.removeprefix('nvidia/')}"
    return f"{need} ({rules})" if rules else need


def _rule(rule: Constraint) -> str:
    if rule.left == MIG_PROFILE and rule.operator in EQUALS:
        return rule.right
    name = rule.left.removeprefix(ATTRIBUTE).removeprefix("${device.").removesuffix("}")
    return f"{name} {rule.operator} {rule.right}".rstrip()


def _as_json(ask: Ask, note: Note) -> dict[str, object]:
    return {
        "namespace": note.namespace,
        "job": note.job,
        "group": note.group,
        "priority": ask.job.priority,
        "queued": ask.count,
        "since": timestamp(note.since),
        "devices": [
            {
                "task": task.name,
                "name": request.name,
                "count": request.count,
                "constraints": list(map(str, request.constraints)),
            }
            for task in ask.group.tasks
            for request in task.requests
        ],
        "state": note.state.value,
        "status": _status(note),
    }
