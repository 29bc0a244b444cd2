"""Compares today's stored files, messages and JSON output with those of earlier releases."""

import json

from support.processes import REPOSITORY

RELEASED = REPOSITORY / "tests/released"
_REMOTE_MEMORY = "/nodes[]/gpus[]/devices[]/memory_mib"
_SETS = ("/kept", "/on_demand/gpus", "/shared", "/leaving", "/share")  # written in any order


def missing_from(now, then, path=""):
    """The places where `now` lacks, changes or retypes something in `then`.

    Added keys do not count, nor do fields at the end of a record that is written as an array.
    """
    if isinstance(then, dict) and isinstance(now, dict):
        lost = [f"{path}/{key}" for key in then if key not in now]
        for key in then.keys() & now.keys():
            lost += missing_from(now[key], then[key], f"{path}/{key}")
        return lost
    if isinstance(then, list) and isinstance(now, list):
        if len(set(map(type, then))) > 1:  # only a record has items of several types
            now = now[: len(then)]
        elif path.endswith(_SETS) and all(isinstance(each, str) for each in now + then):
            now, then = sorted(now), sorted(then)
        if len(now) == len(then):
            pairs = enumerate(zip(now, then, strict=True))
            return [lost for at, pair in pairs for lost in missing_from(*pair, f"{path}/{at}")]
    is_same = now == then and type(now) is type(then)  # to Python, 1, 1.0 and True are equal
    return [] if is_same else [f"{path}: {then!r} is now {now!r}"]


def shape_of(value, path=""):
    """Every path in a JSON value, with its type, such as `/gpus[]/index: int`."""
    found = {f"{path}: {type(value).__name__}"}
    if isinstance(value, dict):
        for key, member in value.items():
            found |= shape_of(member, f"{path}/{key}")
    elif isinstance(value, list):
        for member in value:
            found |= shape_of(member, f"{path}[]")
    return found


def lost_shapes(shapes, file):
    """By command, the paths and types that are in a file of tests/released but not in `shapes`."""
    lost = {}
    for command, released in json.loads((RELEASED / file).read_text()).items():
        # A reading has always been a number, or null where the GPU does not give it.
        readings = {path for path in shapes[command] if "/readings/" in path}
        numbers = {path.replace("NoneType", "int") for path in readings}
        nulls = {path.rpartition(": ")[0] + ": NoneType" for path in readings}
        # Release 0.2.0 did not know the memory of another node's shared device.
        if f"{_REMOTE_MEMORY}: int" in shapes[command]:
            nulls.add(f"{_REMOTE_MEMORY}: NoneType")
        if paths := set(released) - shapes[command] - numbers - nulls:
            lost[command] = sorted(paths)
    return lost
