"""Shows the plan for a change of MIG layout, as text or as JSON."""

from nomad_gpu.cli.views import slices
from nomad_gpu.cli.views.output import say, warn
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.model import Layout
from nomad_gpu.text import plural
from nomad_gpu.workflows.mig_plan import GpuPlan, Plan


def show_plan(plan: Plan) -> None:
    for each in plan.gpus:
        title = f"GPU {each.gpu.index}  {each.gpu.name}"
        if each.changes:
            say(f"{title}: {describe(each.gpu.layout)} -> {describe(each.target)}", "bold")
            _show_change(each, allocations_known=not plan.nomad.problem)
        else:
            say(f"{title} already has the layout {describe(each.target)}; nothing to do.")
    if plan.nomad.problem:
        warn(f"some allocations may be unknown: {plan.nomad.problem}")


def _show_change(plan: GpuPlan, allocations_known: bool) -> None:
    units = max(start + each.size for each in plan.profiles for start in each.starts)
    say(f"  before  {slices.draw(plan.gpu.layout, units)}")
    say(f"  after   {slices.draw(plan.target, units)}")
    if plan.kept:
        say(f"  Keeps {plural(len(plan.kept), 'instance')} untouched.")
    for allocation in plan.moving:
        say(f"  Moves {allocation}")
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


def _allocation_as_json(allocation: Allocation) -> object:
    return {
        "id": allocation.id,
        "namespace": allocation.namespace,
        "job": allocation.job,
        "name": allocation.name,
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
                "moves": list(map(_allocation_as_json, each.moving)),
                "may_move": list(map(_allocation_as_json, each.at_risk)),
                "in_the_way": list(dict.fromkeys([*each.obstacles, *each.open_by])),
            }
            for each in plan.gpus
        ],
        "nomad_problem": plan.nomad.problem or None,
    }
