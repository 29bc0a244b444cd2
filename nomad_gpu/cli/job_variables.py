"""The values of a job file's variables, joined into the one HCL 2 file that Nomad's API takes.

As with `nomad job run`, `--var` beats `--var-file`, which beats `NOMAD_VAR_*`.

python-hcl2 finds what a job declares and what a file assigns. It refuses some HCL that Nomad
accepts, so where it fails the names are guessed line by line, and Nomad judges the syntax.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_PREFIX = "NOMAD_VAR_"
_LONGEST_PARSED = 64 * 1024  # python-hcl2 needs seconds for more
_LIKELY_DECLARATION = re.compile(r'variable\s+"?([\w-]+)')
_LIKELY_ASSIGNMENT = re.compile(r"^[ \t]*([\w-]+)[ \t]*=.*", re.MULTILINE)


@dataclass(frozen=True)
class _Assignment:
    """One `name = value` of a variables file, and the part of the text that it takes up."""

    name: str
    start: int
    end: int


def joined_variables(
    job_text: str, file_text: str, flags: Mapping[str, str], environ: Mapping[str, str]
) -> str:
    inherited = _from_environment(job_text, environ)
    if not inherited and not flags:
        return file_text
    assignments = _assignments(file_text)
    for assignment in assignments:
        inherited.pop(assignment.name, None)
    # Nomad refuses a file that assigns a name twice.
    kept = _without(file_text, [each for each in assignments if each.name in flags])
    added = [f"{name} = {_as_hcl(value)}" for name, value in {**inherited, **flags}.items()]
    return "\n".join([kept, *added, ""])


def _from_environment(job_text: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Only the job's own variables: the rest may be secrets that are meant for other jobs."""
    values = {
        name.removeprefix(_PREFIX): value
        for name, value in environ.items()
        if name.startswith(_PREFIX)
    }
    if not any(name in job_text for name in values):
        return {}
    declared = _declared(job_text)
    return {name: value for name, value in values.items() if name in declared}


def _as_hcl(value: str) -> str:
    """A list or a map goes as it is written, and anything else as a string."""
    if value.startswith(("[", "{")):
        return value
    return json.dumps(value, ensure_ascii=False).replace("${", "$${").replace("%{", "%%{")


def _without(text: str, assignments: list[_Assignment]) -> str:
    """The text less those assignments. Line breaks stay, so that Nomad names the user's lines."""
    pieces, position = [], 0
    for each in assignments:
        pieces.append(text[position : each.start])
        pieces.append("\n" * text.count("\n", each.start, each.end))
        position = each.end
    return "".join(pieces) + text[position:]


def _declared(job_text: str) -> set[str]:
    """The names in `variable "name" {}` blocks, and in `variables { name = ... }`."""
    body = _parse(job_text)
    if body is None:
        return set(_LIKELY_DECLARATION.findall(job_text))
    names = set()
    for block in _children(body, "block"):
        kind, label = (_source(job_text, node).strip('"') for node in block.children[:2])
        if kind == "variable":
            names.add(label)
        elif kind == "variables":
            (contents,) = _children(block, "body")
            names.update(each.name for each in _attributes(job_text, contents))
    return names


def _assignments(file_text: str) -> list[_Assignment]:
    if not file_text:
        return []
    body = _parse(file_text)
    if body is None:
        matches = _LIKELY_ASSIGNMENT.finditer(file_text)
        return [_Assignment(match[1], match.start(), match.end()) for match in matches]
    return _attributes(file_text, body)


def _parse(text: str) -> Any:
    """The syntax tree of the file's body, or None if python-hcl2 is of no use for it."""
    if len(text) > _LONGEST_PARSED:
        return None
    import hcl2  # here, because it is slow to load and seldom needed

    try:
        (body,) = hcl2.parses_to_tree(text).children
    except Exception:  # it has no error class of its own
        return None
    for part in body.find_data("string_part"):
        if isinstance(piece := part.children[0], str) and "\n" in piece:
            return None  # it has overrun a string's end, as it does after a lone $${
    return body


def _attributes(text: str, body: Any) -> list[_Assignment]:
    return [
        _Assignment(_source(text, node.children[0]), node.meta.start_pos, node.meta.end_pos)
        for node in _children(body, "attribute")
    ]


def _children(node: Any, rule: str) -> list[Any]:
    return [child for child in node.children if getattr(child, "data", None) == rule]


def _source(text: str, node: Any) -> str:
    place = getattr(node, "meta", node)  # a rule has its place in `meta`, and a token in itself
    return text[place.start_pos : place.end_pos]
