"""Shows the plan for a change of MIG layout, and where allocations would go, as text or JSON."""

from collections.abc import Sequence

from nomad_gpu.cli.views import slices
from nomad_gpu.cli.views.output import say, warn
from nomad_gpu.cluster.remote.previews import LayoutChange, Move, Preview
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.model import Layout
from nomad_gpu.text import plural


def show_plan(plan: Preview) -> None:
    for each in plan.layouts:
        title = f"GPU {each.gpu.index}  {each.model}"
        if each.changes:
            say(f"{title}: {describe(each.before)} -> {describe(each.after)}", "bold")
            _show_change(each, allocations_known=not plan.nomad_problem)
        else:
            say(f"{title} already has the layout {describe(each.after)}; nothing to do.")
    warn_of_unknown(plan)
    for warning in _warnings(plan.moves):
        warn(warning)


def show_moves(moves: Sequence[Move]) -> None:
    for move in moves:
        say(f"  {move.shown} {move.verdict}", "" if move.has_place else "yellow")
        _show_timing(move)
    for warning in _warnings(moves):
        warn(warning)


def _show_timing(move: Move) -> None:
    if move.timing:
        say(f"    {move.timing}")


def warn_of_unknown(plan: Preview) -> None:
    if plan.nomad_problem:
        warn(f"some allocations may be unknown: {plan.nomad_problem}")


def _warnings(moves: Sequence[Move]) -> list[str]:
    return [each.warning for each in moves if each.warning]


def _show_change(change: LayoutChange, allocations_known: bool) -> None:
    say(f"  before  {slices.draw(change.before, change.units)}")
    say(f"  after   {slices.draw(change.after, change.units)}")
    if change.kept:
        untouched = "" if change.may_move else " untouched"
        say(f"  Keeps {plural(len(change.kept), 'instance')}{untouched}.")
    for move in change.moves:
        if move.destination:
            say(f"  Moves {move.shown}, which {move.verdict}", "" if move.has_place else "yellow")
        else:
            say(f"  Waits for {move.shown}, which is already being stopped")
        _show_timing(move)
        if move.id in [each.id for each in change.may_move]:
            say("    It must leave because its instance may get another index.")
    if allocations_known and not change.moves:
        say("  Moves no allocation.")
    for process in change.in_the_way:
        say(f"  In the way: {process}", "red")


def _layout_as_json(layout: Layout) -> object:
    instances = [
        {"profile": p.profile, "start": p.start, "size": p.size, "compute_slices": p.compute}
        for p in layout or ()
    ]
    return {"mig": layout is not None, "instances": instances}


def allocation_as_json(allocation: Allocation | Move) -> dict[str, object]:
    return {
        "id": allocation.id,
        "namespace": allocation.namespace,
        "job": allocation.job,
        "name": allocation.name,
    }


def _move_as_json(move: Move) -> object:
    destination = move.destination.value if move.destination else None
    return allocation_as_json(move) | {
        "destination": destination,
        "node": move.node,
        "why": move.why,
    }


def moves_as_json(plan: Preview) -> dict[str, object]:
    return {
        "moves": list(map(_move_as_json, plan.moves)),
        "warnings": _warnings(plan.moves),
        "nomad_problem": plan.nomad_problem or None,
    }


def plan_as_json(plan: Preview) -> dict[str, object]:
    return {
        "gpus": [
            {
                "index": each.gpu.index,
                "uuid": each.gpu.uuid,
                "changes": each.changes,
                "before": _layout_as_json(each.before),
                "after": _layout_as_json(each.after),
                "kept": each.kept,
                "moves": list(map(_move_as_json, each.moves)),
                "may_move": list(map(allocation_as_json, each.may_move)),
                "in_the_way": each.in_the_way,
            }
            for each in plan.layouts
        ],
        "warnings": _warnings(plan.moves),
        "nomad_problem": plan.nomad_problem or None,
    }
