"""Turns advice that was written for a node's own shell into advice for another machine's."""

import re
import shlex

from nomad_gpu.cluster.node import Node

_COMMAND = re.compile(
    r"\bnomad-gpu (cordon|uncordon|drain|reset|health clear|health|history|mig [a-z]+)\b"
)


def aimed(text: str, node: Node) -> str:
    """The text with `--node` in each of our commands, if the node takes them."""
    if node.has_opted_in:
        return _COMMAND.sub(lambda match: f"{match[0]} --node {shlex.quote(node.name)}", text)
    return f"on the node: {text}" if _COMMAND.search(text) else text
