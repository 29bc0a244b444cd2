"""Turns advice that was written for a node's own shell into advice for another machine's."""

import re
import shlex
from collections.abc import Iterable

from nomad_gpu.cluster.node import Node

_COMMAND = r"\bnomad-gpu (?:cordon|uncordon|drain|reset|health clear|health|history|mig [a-z]+)\b"


def aimed(text: str, node: Node, quoted: Iterable[str | None] = ()) -> str:
    """The text with `--node` in each of our commands, if the node takes them.

    `quoted` are operators' own words, such as a cordon's reason. A command in those is not ours.
    """
    theirs = [each for each in quoted if each and re.search(_COMMAND, each)]
    as_shown = sorted([*theirs, *map(shlex.quote, theirs)], key=len, reverse=True)
    pattern = re.compile("|".join([*map(re.escape, as_shown), f"({_COMMAND})"]))
    if not node.has_opted_in:
        return f"on the node: {text}" if any(pattern.findall(text)) else text
    option = f" --node {shlex.quote(node.name)}"
    return pattern.sub(lambda match: match[0] + option if match[1] else match[0], text)
