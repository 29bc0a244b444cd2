"""Shows the plan for a change of MIG layout, and where allocations would go, as text or JSON."""

from collections.abc import Iterable, Sequence

from nomad_gpu.cli.views import slices
from nomad_gpu.cli.views.output import say, warn
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.scheduling.outlook import Prospect
from nomad_gpu.model import Layout
from nomad_gpu.text import plural
from nomad_gpu.workflows.lookout import Outlook
from nomad_gpu.workflows.mig_plan import GpuPlan, Plan


def show_plan(plan: Plan) -> None:
    for each in plan.gpus:
        title = f"GPU {each.gpu.index}  {each.gpu.name}"
        if each.changes:
            say(f"{title}: {describe(each.gpu.layout)} -> {describe(each.target)}", "bold")
            _show_change(each, plan.outlook, allocations_known=not plan.nomad.problem)
        else:
            say(f"{title} already has the layout {describe(each.target)}; nothing to do.")
    if plan.nomad.problem:
        warn(f"some allocations may be unknown: {plan.nomad.problem}")
    for warning in _warnings(plan.outlook.values()):
        warn(warning)


def show_prospects(prospects: Sequence[Prospect]) -> None:
    for prospect in prospects:
        say(f"  {prospect}", "" if prospect.has_place else "yellow")
    for warning in _warnings(prospects):
        warn(warning)


def _warnings(prospects: Iterable[Prospect]) -> list[str]:
    return [each.warning for each in prospects if each.warning]


def _show_change(plan: GpuPlan, outlook: Outlook, allocations_known: bool) -> None:
    units = max(start + each.size for each in plan.profiles for start in each.starts)
    say(f"  before  {slices.draw(plan.gpu.layout, units)}")
    say(f"  after   {slices.draw(plan.target, units)}")
    if plan.kept:
        say(f"  Keeps {plural(len(plan.kept), 'instance')} untouched.")
    for allocation in plan.moving:
        if prospect := outlook.get(allocation.id):
            style = "" if prospect.has_place else "yellow"
            say(f"  Moves {allocation}, which {prospect.verdict}", style)
        else:
            say(f"  Waits for {allocation}, which is already being stopped")
    for allocation in plan.at_risk:
        say(f"  Replaces {allocation} afterwards, if its instance's index shifts")
    if allocations_known and not plan.moving and not plan.at_risk:
        say("  Moves no allocation.")
    for process in dict.fromkeys([*plan.obstacles, *plan.open_by]):
        say(f"  In the way: {process}", "red")


def _layout_as_json(layout: Layout) -> object:
    instances = [
        {"profile": p.profile, "start": p.start, "size": p.size, "compute_slices": p.compute}
        for p in layout or ()
    ]
    return {"mig": layout is not None, "instances": instances}


def _allocation_as_json(allocation: Allocation) -> dict[str, object]:
    return {
        "id": allocation.id,
        "namespace": allocation.namespace,
        "job": allocation.job,
        "name": allocation.name,
    }


def _move_as_json(allocation: Allocation, prospect: Prospect | None) -> object:
    """With no prospect, the allocation is already being stopped."""
    return _allocation_as_json(allocation) | {
        "destination": prospect.destination.value if prospect else None,
        "node": prospect.host.name if prospect and prospect.host else None,
        "why": prospect.why or None if prospect else None,
    }


def outlook_as_json(outlook: Outlook, nomad_problem: str) -> object:
    return {
        "moves": [_move_as_json(each.allocation, each) for each in outlook.values()],
        "warnings": _warnings(outlook.values()),
        "nomad_problem": nomad_problem or None,
    }


def plan_as_json(plan: Plan) -> object:
    return {
        "gpus": [
            {
                "index": each.gpu.index,
                "uuid": each.gpu.uuid,
                "changes": each.changes,
                "before": _layout_as_json(each.gpu.layout),
                "after": _layout_as_json(each.target),
                "kept": sorted(each.kept),
                "moves": [_move_as_json(one, plan.outlook.get(one.id)) for one in each.moving],
                "may_move": list(map(_allocation_as_json, each.at_risk)),
                "in_the_way": list(dict.fromkeys([*each.obstacles, *each.open_by])),
            }
            for each in plan.gpus
        ],
        "warnings": _warnings(plan.outlook.values()),
        "nomad_problem": plan.nomad.problem or None,
    }
