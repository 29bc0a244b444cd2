"""The terminal's side of a command on other nodes: the plan, the question and the progress."""

import secrets
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout, suppress

import click

from nomad_gpu.cli.answer import agrees_to_stop
from nomad_gpu.cli.context import Context
from nomad_gpu.cli.options import Invocation
from nomad_gpu.cli.views.output import say, warn
from nomad_gpu.cli.views.plan import show_moves, show_plan, warn_of_unknown
from nomad_gpu.cluster.fleet.aiming import aimed
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.messages import Line
from nomad_gpu.cluster.remote.previews import Move
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.text import plural, span
from nomad_gpu.workflows.execution import names_of
from nomad_gpu.workflows.remote.exchange import Exchange
from nomad_gpu.workflows.remote.reset_rollouts import RolloutRecord
from nomad_gpu.workflows.remote.rollout import (
    NodeResult,
    Part,
    Rollout,
    RolloutHooks,
    may_compete,
    parts_for,
)

_UNCHANGED = "Nothing was changed"


def plan(context: Context, command: Command, parts: Sequence[Part]) -> None:
    """Gives each part its node's plan, or the reason why it has none."""
    exchange = _exchange(context, command, secrets.token_hex(8))
    with closing(exchange), redirect_stdout(sys.stderr):
        Rollout(exchange, parts, _hooks(command, parts, yes=False)).plan()


def roll_out(call: Invocation, command: Command, yes: bool, parts: list[Part]) -> None:
    """Plans, asks and runs. `parts` is filled in, and says how far it got if this raises."""
    parts += parts_for(call.context.operator, call.targets)
    _name_unavailable(parts, call.skip_unavailable)
    record = RolloutRecord(Variables(call.context.operator), command, call.targets, len(parts))
    with closing(_exchange(call.context, command, record.id)) as exchange:
        rollout = Rollout(exchange, parts, _hooks(command, parts, yes))
        rollout.plan()
        _show_plans(command, parts)
        check_older_nodes(command, parts)
        _require_sound_plans(parts)
        _show_pace(parts, call.max_parallel)
        moves = [move for part in parts for move in part.moves]
        if moves and not (yes or agrees_to_stop(moves)):
            raise click.Abort
        record.begin()
        ending = _run(rollout, call.max_parallel, yes)
    if lines := [*ending, *_failures(parts)]:
        raise RefusedError("\n".join([*lines, _tally(parts)] if len(parts) > 1 else lines))
    if all(part.result is not NodeResult.UNAVAILABLE for part in parts):
        record.finish()
    if len(parts) > 1:
        say(_tally(parts), "bold")
    if command.action is not Action.CORDON and any(part.changed for part in parts):
        say("The servers, and so the fleet's views, will show this within about 10 s.")


def _exchange(context: Context, command: Command, rollout_id: str) -> Exchange:
    """An exchange waits for the servers by itself, and for longer than an election takes."""
    return Exchange(Variables(context.operator.without_waiting()), command, rollout_id, warn)


def _run(rollout: Rollout, max_parallel: int, yes: bool) -> list[str]:
    """Returns what cut it short, if that was not a node's failure."""
    ending = []
    try:
        try:
            rollout.run(max_parallel, stops_anything=yes)
        except (KeyboardInterrupt, click.Abort):
            ending.append("called off")
            rollout.call_off()  # before any output, whose pipe the same Ctrl-C may have broken
            with suppress(KeyboardInterrupt):
                warn("called off; Ctrl-C again leaves without waiting for the nodes' answers")
                rollout.await_answers()
    except NomadError as error:
        ending.append(str(error))
    finally:
        rollout.leave()
    return ending


def _name_unavailable(parts: Sequence[Part], skip: bool) -> None:
    lines = [f"{p.name}: {p.error}" for p in parts if p.result is NodeResult.UNAVAILABLE]
    if len(lines) == len(parts):
        raise RefusedError("\n".join([*lines, _UNCHANGED]))
    if lines and not skip:
        advice = f"{_UNCHANGED}. --skip-unavailable goes on without those"
        raise RefusedError("\n".join([*lines, advice]))
    for line in lines:
        warn(f"leaving out {line}")


def _show_plans(command: Command, parts: Sequence[Part]) -> None:
    for part in parts:
        planned = part.preview
        if planned is None:
            if part.result is NodeResult.NO_MATCH and len(parts) > 1:
                say(f"{part.name} is left as it is: {part.error}")
        elif planned.is_done:
            say(f"{part.name}: nothing to do on {names_of(planned.gpus)}.")
        elif command.action is Action.APPLY:
            say(part.name, "bold underline")
            show_plan(planned)
        else:
            moving = f", which moves {plural(len(part.moves), 'allocation')}" if part.moves else ""
            say(f"{part.name}: {command.action.value} {names_of(planned.gpus)}{moving}", "bold")
            show_moves(planned.moves)
            warn_of_unknown(planned)


def _show_pace(parts: Sequence[Part], max_parallel: int) -> None:
    if (to_do := sum(part.is_to_do for part in parts)) > 1:
        say(f"That is {to_do} nodes, {min(max_parallel, to_do)} at a time, until one fails.")
    if max_parallel > 1 and may_compete(parts):
        warn(
            "nodes that change together can count on the same room, so a job that is said to have "
            "some may be left waiting; with --max-parallel 1, each node checks again at its turn"
        )


def check_older_nodes(command: Command, parts: Sequence[Part]) -> None:
    """Fails the parts whose plugin would stop work that nobody chose to stop.

    That includes one with nothing to move, since work can arrive until the servers know.
    """
    if command.action not in (Action.DRAIN, Action.RESET, Action.APPLY):
        return
    for part in parts:
        if not (part.is_to_do and part.preview) or part.preview.spares_work:
            continue
        if not command.force and command.deadline is None:
            part.result = NodeResult.FAILED
            part.error = (
                "its plugin is an older one, which would stop batch jobs and services that have "
                "nowhere to go; upgrade it, or give --deadline to allow that"
            )
        elif part.moves:
            when = f"within {span(command.deadline)}" if command.deadline else "at once"
            warn(
                f"{part.name} stops all of those {when}. Its plugin is an older one, and does not "
                "know that a service with a failed, paused or unpromoted deployment needs room now"
            )


def _require_sound_plans(parts: Sequence[Part]) -> None:
    nothing_matches = not any(part.preview for part in parts)
    for part in parts:
        if part.is_to_do and part.preview and part.preview.obstacle:
            part.result, part.error = NodeResult.FAILED, part.preview.obstacle
        elif part.result is NodeResult.NO_MATCH and nothing_matches:
            part.result = NodeResult.FAILED
    if failures := _failures(parts):
        raise RefusedError("\n".join([*failures, "No node was changed"]))


def _failures(parts: Sequence[Part]) -> list[str]:
    failed = [part for part in parts if part.result is NodeResult.FAILED]
    return [f"{p.name}: {aimed(line, p.node)}" for p in failed for line in p.error.split("\n")]


def _tally(parts: Sequence[Part]) -> str:
    counts = {result: sum(part.result is result for part in parts) for result in NodeResult}
    tally = ", ".join(f"{count} {result.value}" for result, count in counts.items() if count)
    if counts[NodeResult.FAILED] or counts[NodeResult.NOT_STARTED]:
        return f"Of {plural(len(parts), 'node')}: {tally}. Running it again skips what is done"
    return f"Of {plural(len(parts), 'node')}: {tally}."


def _hooks(command: Command, parts: Sequence[Part], yes: bool) -> RolloutHooks:
    """The hooks that print what the nodes say. With several, each line begins with its node."""

    def on_line(part: Part, line: Line) -> None:
        text = aimed(line.text, part.node, [command.reason, *line.quoted])
        (warn if line.is_warning else say)(f"{part.name}: {text}" if len(parts) > 1 else text)

    def on_end(part: Part) -> None:
        if len(parts) > 1:
            left, color = sum(each.is_to_do for each in parts), "red" if part.error else "green"
            say(f"{part.name}: {part.result.value}, with {left} to go", color)

    def confirm(part: Part, moves: Sequence[Move]) -> None:
        say(f"{part.name}: this has changed since the plan:", "bold")
        show_moves(moves)
        if not (yes or agrees_to_stop(moves)):
            raise RefusedError("you declined to stop those")

    return RolloutHooks(on_line, on_end, confirm)
