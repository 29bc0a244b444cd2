"""Shows the plan for a change of MIG layout, and where allocations would go."""

from collections.abc import Sequence

from nomad_gpu.cli.views import slices
from nomad_gpu.cli.views.output import say, warn
from nomad_gpu.cluster.remote.previews import LayoutChange, Move, Preview
from nomad_gpu.core.mig.layout import describe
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
    _warn_of(plan.moves)


def show_moves(moves: Sequence[Move]) -> None:
    for move in moves:
        say(f"  {move.shown} {move.verdict}", "" if move.has_place else "yellow")
        _show_timing(move)
    _warn_of(moves)


def _show_timing(move: Move) -> None:
    if move.timing:
        say(f"    {move.timing}")


def warn_of_unknown(plan: Preview) -> None:
    if plan.nomad_problem:
        warn(f"some allocations may be unknown: {plan.nomad_problem}")


def _warn_of(moves: Sequence[Move]) -> None:
    for move in (each for each in moves if each.warning):
        warn(move.warning)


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
