"""Our own values in the form in which Nomad's API gives them."""

from itertools import groupby

SECOND = 10**9


def _device_groups(grants):
    """Each group's names, with its grants."""
    ordered = sorted(grants, key=lambda each: (each.type, each.group))
    for (kind, name), members in groupby(ordered, lambda each: (each.type, each.group)):
        yield {"Vendor": "nvidia", "Type": kind, "Name": name}, list(members)


def offered_devices(reasons):
    """A node's device groups. `reasons` says why each grant is out of service, or is empty."""

    def instance(grant):
        return {"ID": grant.id, "Healthy": not reasons[grant], "HealthDescription": reasons[grant]}

    groups = _device_groups(reasons)
    return [names | {"Instances": list(map(instance, grants))} for names, grants in groups]


def job_of(members, count):
    """The job of these allocations, with one task in each group. `count` gives a group's count."""
    first = members[0]
    task = {"Name": "main", "Driver": "raw_exec", "KillTimeout": round(first.exit_seconds * SECOND)}
    requests = [{"Name": f"nvidia/{each.type}", "Count": 1} for each in first.grants]
    task["Resources"] = {"Devices": requests}
    groups = dict.fromkeys(each.group for each in members)
    return {
        "ID": first.job,
        "Namespace": first.namespace,
        "Type": first.kind,
        "Version": 0,
        "Datacenters": ["*"],
        "NodePool": "default",
        "Priority": first.newcomer.priority if first.newcomer else 50,
        "JobModifyIndex": first.newcomer.job_index if first.newcomer else 1,
        "TaskGroups": [{"Name": name, "Count": count(name), "Tasks": [task]} for name in groups],
    }


def listed(allocation):
    """An allocation in a job's list or the cluster's, which has neither its job nor its devices."""
    status = "complete"
    if allocation.alive:
        status = "pending" if allocation.newcomer else "running"
    is_replacement = allocation.newcomer and allocation.newcomer.is_replacement
    return {
        "ID": allocation.id,
        "Namespace": allocation.namespace,
        "JobID": allocation.job,
        "JobType": allocation.kind,
        "TaskGroup": allocation.group,
        "Name": allocation.name,
        "NodeID": allocation.node,
        "DesiredStatus": "run" if allocation.wanted else "stop",
        "ClientStatus": "failed" if allocation.has_failed else status,
        "DesiredTransition": {"Migrate": allocation.moved or None},
        "DeploymentStatus": {"Healthy": True} if allocation.judged else None,
        "PreviousAllocation": "earlier" if is_replacement else "",
        "TaskStates": {} if allocation.newcomer else {"main": _task_state(allocation)},
        "CreateTime": round(allocation.created_at * SECOND),
        "ModifyTime": round(allocation.changed_at * SECOND),
    }


def _task_state(allocation):
    """A task that started long ago."""
    start = {"StartedAt": "1970-01-01T00:00:01Z", "Events": [{"Type": "Received", "Time": SECOND}]}
    return {"State": "running" if allocation.alive else "dead", **start}


def with_resources(allocation):
    groups = _device_groups(allocation.grants)
    devices = [names | {"DeviceIDs": [each.id for each in grants]} for names, grants in groups]
    resources = {"Tasks": {"main": {"Devices": devices}}}
    return listed(allocation) | {"AllocatedResources": resources}
