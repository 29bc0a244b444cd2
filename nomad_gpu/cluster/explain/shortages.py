"""Finds what is in the way of a well-written `device` block, and the fixes that a trial proves."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain import other_types, partitioning, sets, sized_advice
from nomad_gpu.cluster.explain.finding import Finding, shortened, some
from nomad_gpu.cluster.explain.never_served import can_give
from nomad_gpu.cluster.explain.trial import Suppose, Trial, roll_out
from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.planner.wording import held_by_predecessor
from nomad_gpu.cluster.scheduling.constraints import MEMORY_SIZE
from nomad_gpu.cluster.scheduling.matching import allowed_ids, large_enough, matching
from nomad_gpu.cluster.scheduling.node_draft import Lack
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.sharing.modes import MEMORY, SHARED, name_in
from nomad_gpu.text import plural


def too_many(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Finding:
    """The finding on a count that no group could meet, even with nothing held."""
    matched = matching(groups, request)
    best = max(matched, key=lambda group: len(allowed_ids(group, request)))
    most = len(allowed_ids(best, request))
    beside = [group for group in matched if group.node == best.node]
    problem = f"count = {request.count} must come from one group on one node."
    changes = f"The task then gets {plural(most, 'device')}, not {request.count}."
    if best.type == MEMORY:
        problem += f" The largest device has {plural(most, 'unit')} of {best.text('memory')} MiB."
        changes = "The task then gets less memory than it asks for."
    elif best.set_name and _devices_like(best, beside) >= request.count:
        problem += (
            f" On {best.node}, {best.group_by} divides the {best.kind} into sets of at most "
            f'{len(best.ids)}; a node with group_by = "model" has them in one group.'
        )
    elif len({group.kind for group in beside}) > 1:
        sizes = some(f"{len(group.ids)} of {group.kind}" for group in beside)
        problem += f" Unlike devices are not combined: {best.node} has {sizes}."
    else:
        what = "different devices" if best.type == SHARED else "devices"
        problem += f" The most {what} in one is {most}: {best.kind} on {best.node}."
    fewer = replace(request, count=most)
    return Finding(problem, f"Use count = {most}.", changes=changes, request=fewer)


def _devices_like(group: DeviceGroup, groups: Sequence[DeviceGroup]) -> int:
    return len(
        {device_id.uuid for each in groups if each.kind == group.kind for device_id in each.ids}
    )


def in_the_way(trial: Trial, request: DeviceRequest) -> list[Finding]:
    """What keeps the task group from a place, if anything does, and who has the block's devices."""
    ask, draft = trial.ask, trial.fork()
    found, refusal = roll_out(draft, ask)
    is_free = bool(trial.fits(request))
    if refusal is None or (is_free and not all(map(trial.fits, ask.group.requests))):
        return []
    if own := held_by_predecessor(draft, replace(ask, replaces=ask.replaces[len(found) :])):
        return [replace(Finding.of(own), changes="It is down until the new device is made.")]
    part = f"only {len(found)} of its {ask.count} allocations"
    if refusal.lack is Lack.DISTINCT_HOSTS:
        problem = f"With distinct_hosts, each needs a node of its own, so there is room for {part}."
    elif refusal.lack > Lack.ADMISSION:
        problem = f"There is room for {part}: {refusal}." if found else f"{refusal}."
    elif found:
        to_make = "" if all(each.is_on_offer for each in found) else ", or room to make them,"
        problem = f"There are free devices{to_make} for {part}."
    elif is_free:
        problem = "Each block fits alone, but no node has room for all that the job asks for."
    elif request.sized:
        problem = "No such device is free"
        problem += "." if trial.lacks_reports else ", and no on-demand card has room to make one."
    else:
        problem = " ".join(["No group has enough free.", *sets.scattered(request, trial.groups)])
    parts = [Finding(problem), *(Finding("", fix) for fix in _without_an_edit(trial, refusal.lack))]
    if not (trial.works(Suppose.BEST) or trial.lacks_reports):
        parts.append(_in_its_own_way(trial))
    if others := some(_free_alternatives(trial, request)):
        changes = "What is free is not what the job asks for, so check that it would do."
        parts.append(Finding("", f"allow what is free now: {others}", changes=changes))
    problem = " ".join(each.problem for each in parts if each.problem)
    fix = ", or ".join(each.fix for each in parts if each.fix)
    holders = _holders(request, trial) if refusal.lack <= Lack.ADMISSION else ()
    changes = " ".join(each.changes for each in parts if each.changes)
    return [Finding(problem, fix and f"{fix[0].upper()}{fix[1:]}.", holders, changes)]


def _holders(request: DeviceRequest, trial: Trial) -> tuple[str, ...]:
    """A line for each device that would suit, under its own name or another, and is not free."""
    groups = large_enough(trial.groups, request)
    ids = [(group.node, each) for group in groups for each in allowed_ids(group, request)]
    for card in (card for node in trial.nodes for card in node.described_cards):
        if card.is_on_demand and can_give(request, card.model):
            on_it = (each for device in card.devices for each in device.ids)
            ids += ((card.node.name, i) for i in on_it if request.sized or name_in(i.id))
    lines: Counter[str] = Counter()
    for (node, _), each in {(node, each.id): each for node, each in ids}.items():
        held = f"held by {each.holder}" if each.holder else ""
        if why := "; ".join(filter(None, [held, each.unavailable])):
            lines[f"{node}  {each.uuid}  {why}"] += 1
    return shortened([line if n == 1 else f"{line} ({n} shares)" for line, n in lines.items()])


def _without_an_edit(trial: Trial, lack: Lack) -> list[str]:
    """Each way in which the group as it is would be placed: by waiting, or by cards in service."""
    wait = f"wait for {'a holder' if lack <= Lack.ADMISSION else 'other work there'} to end"
    fixes = [wait] if trial.works(Suppose.OTHERS_END) else []
    needed = next((s for s in (Suppose.IN_SERVICE, Suppose.BEST) if trial.works(s)), None)
    if needed is None or (fixes and needed is Suppose.BEST):
        return fixes
    used = {placement.node.id for placement in trial.place(needed).found}
    statuses = [card.gpu.status for n in trial.nodes if n.id in used for card, _ in n.troubles]
    names = (
        "uncordon GPU" if s in (Status.CORDONED, Status.DRAINED) else "doctor" for s in statuses
    )
    if commands := " and ".join(f"`nomad-gpu {name}`" for name in dict.fromkeys(names)):
        first = f"{wait}, and " if needed is Suppose.BEST else ""
        fixes.append(f"{first}run {commands} on its node")
    return fixes


def _in_its_own_way(trial: Trial) -> Finding:
    """The finding on a group that would be short even with the cluster to itself."""
    ask, count, update = trial.ask, trial.ask.group.count, trial.as_update()
    if trial.is_canary and not trial.is_hopeless:
        problem = "A canary runs beside the allocations that it replaces, which keep their devices."
        if not update.missing:
            changes = "Each old allocation then ends before its successor is known to be healthy."
            return Finding(problem, "set canary = 0 in its update block", changes=changes)
        if not trial.place_afresh().refusal:
            fix = "stop the job with `nomad job stop`, and then run this version"
            return Finding(problem, fix, changes="It is down in between.")
        return Finding(problem)
    room = len(trial.place_afresh(Suppose.BEST).found)
    problem = f"Even with no other job running, {room or 'none'} of the {count} would fit."
    if trial.job_draft(Suppose.BEST).is_crowded:
        problem = "The job's groups do not fit together, even with no other job running."
    if ask.job.kind == "batch" and room and not ask.is_all_or_nothing:
        return Finding(f"{problem} The rest start as its own allocations finish.")
    if not 0 < (fewer := count - update.missing) < count or ask.job.runs_everywhere:
        return Finding(problem)
    changes = f"The job then runs {plural(fewer, 'allocation')} of it, not {count}."
    return Finding(problem, f"give the group count = {fewer}", changes=changes)


def ways_out(trial: Trial, request: DeviceRequest) -> list[Finding]:
    """The other ways to place more of the group: a new layout, or another device type."""
    findings = [layout] if (layout := partitioning.advice(trial, request)) else []
    other = other_types.advice(request, trial.groups)
    if other and other.request:
        edited = trial.edited(request, other.request)
        count, missing = edited.ask.count, edited.missing
        if missing < trial.missing:
            part = f" It is enough for only {count - missing} of the {count}." if missing else ""
            findings.append(replace(other, changes=other.changes + part))
    return findings


def by_other_naming(trial: Trial, request: DeviceRequest) -> list[Finding]:
    """The sized block for one of the usual types, or the reverse, if that places more."""
    if request.sized and trial.lacks_reports:
        return []
    if request.sized:
        other = sized_advice.unsized(request, trial.groups)
        other = other and replace(other, problem="A device that is not made to order is free.")
    else:
        other = sized_advice.as_sized(request, trial.groups)
    return [other] if other and trial.edited(request, other.request).missing < trial.missing else []


def _free_alternatives(trial: Trial, request: DeviceRequest) -> list[str]:
    """The hardware that the block rules out, if the group would be placed were that allowed."""
    needs = tuple(rule for rule in request.constraints if rule.left in (MEMORY_SIZE, sets.NVLINK))
    allowed, kinds = set(matching(trial.groups, request)), []
    for kind in sorted({group.type for group in allowed if not group.sized}):
        wider = DeviceRequest(f"{VENDOR}/{kind}", request.count, needs)
        if wider != request and not trial.edited(request, wider).missing:
            others = (group for group in trial.groups if group not in allowed)
            kinds += [group.kind for group in others if other_types.is_free(wider, [group])]
    return kinds
