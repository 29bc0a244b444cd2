"""Every field in which two plugins' fingerprints, reservations and stats differ."""

from google.protobuf.json_format import MessageToDict
from support.cluster import HALVES


def _flat(value, path):
    if not isinstance(value, dict):
        return {path: value}
    return {k: v for key, each in value.items() for k, v in _flat(each, (*path, key)).items()}


def _fields(bench, rig):
    """By the kind of device and the field's path; then by device."""
    fields = {}
    with bench.serving(rig) as host:
        stats = {
            name: (group.vendor, group.type, group.name, each)
            for group in host.received("Stats")[-1].groups
            for name, each in group.instance_stats.items()
        }
        for group in host.groups().values():
            shared = {k: v for k, v in MessageToDict(group).items() if k != "devices"}
            for device in group.devices:
                described = {"group": shared, "device": MessageToDict(device)}
                described["reserve"] = MessageToDict(host.reserve(device.id))
                if device.id in stats:
                    *names, each = stats[device.id]
                    described["stats"] = MessageToDict(each) | {"group": names, "timestamp": "set"}
                kind = "MIG" if device.id.startswith("MIG-") else "GPU"
                for path, value in _flat(described, (kind,)).items():
                    fields.setdefault(path, {})[device.id] = value
    return fields


def differences(first, second):
    rig = first.rig(3)
    if rig.scripted:
        rig.partition(2, dict.fromkeys(HALVES, "3g.40gb"))
    ours, theirs = _fields(first, rig), _fields(second, rig)
    paths = sorted(ours.keys() | theirs.keys())
    differing = [path for path in paths if ours.get(path) != theirs.get(path)]
    for path in differing:
        sides = (next(iter(side.get(path, {0: None}).values())) for side in (ours, theirs))
        yield f"{'.'.join(path)}: {' | '.join(repr(side)[:50] for side in sides)}"
    yield f"{len(paths) - len(differing)} of {len(paths)} fields are equal"
