"""The values of a job file's variables, joined into the one HCL 2 file that Nomad's API takes.

As with `nomad job run`, `--var` beats `--var-file`, a later file beats an earlier one, and any file
beats `NOMAD_VAR_*`. HCL is only cut into its statements here. Nomad judges and evaluates them.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nomad_gpu.errors import ConfigError

_PREFIX = "NOMAD_VAR_"
_IN_CODE = re.compile(
    r"""
      (?P<comment> (?:\#|//) [^\n]* | /\* .*? (?:\*/|\Z) )
    | <<-? (?P<tag>[\w-]+) \r?\n .*? (?: ^[ \t]* (?P=tag) [ \t]* (?=\r?$) | \Z )
    | \w+ | .
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_IN_STRING = re.compile(r'\\.|\$\$\{|%%\{|[$%]\{|[^"\\$%]+|.', re.DOTALL)
_CLOSING = {"{": "}", "[": "]", "(": ")", '"': '"'}
_ASSIGNMENT = re.compile(r"([\w-]+)\s*=\s*(.*)", re.DOTALL)
_DECLARATION = re.compile(r'(?:variables|variable\s+"?([\w-]+)"?)\s*\{(.*)\}', re.DOTALL)
_TEXT_OR_NUMBER = re.compile(r'(?:string|number|)$|["<0-9-]')  # as a type, or as a default


class _Statement(NamedTuple):
    """One assignment or block that is inside no other."""

    source: str  # with its comments and its line break
    code: str  # without them. It is empty if a bracket or a string is never closed.

    @property
    def assigned(self) -> str | None:
        """The name to which it gives a value, if it does."""
        match = _ASSIGNMENT.match(self.code)
        return match[1] if match else None


def joined_variables(
    job_text: str,
    files: Sequence[tuple[str, str]],
    flags: Mapping[str, str],
    environ: Mapping[str, str],
) -> tuple[str, list[str]]:
    """The file for Nomad, and the names that were given a value though the job declares none.

    `files` has each file's name and text. Only the job's own variables are taken from the
    environment, since the rest may be secrets that are meant for other jobs.
    """
    declared = _declared(job_text)
    inherited = {name: environ[_PREFIX + name] for name in declared if _PREFIX + name in environ}
    sources = [
        [_from_flag(name, value, declared) for name, value in inherited.items()],
        *(_from_file(name, text) for name, text in files),
        [_from_flag(name, value, declared) for name, value in flags.items()],
    ]
    # Nomad refuses a file that assigns a name twice. What is overridden leaves its line breaks,
    # and the environment comes last, so that Nomad names the first file's lines rightly.
    winners = {each.assigned: source for source in sources for each in source if each.assigned}
    joined = "".join(
        each.source
        if each.assigned is None or winners[each.assigned] is source
        else "\n" * each.source.count("\n")
        for source in (*sources[1:], sources[0])
        for each in source
    )
    return joined, [name for name in winners if name not in declared]


def _from_flag(name: str, value: str, declared: Mapping[str, str]) -> _Statement:
    """The assignment for a `--var` or a `NOMAD_VAR_*`, whose meaning goes by the declared type."""
    takes_text = _TEXT_OR_NUMBER.match(declared.get(name, ""))
    is_expression = not takes_text and value.lstrip().startswith(("[", "{"))
    return _assignment(name, value if is_expression else _as_hcl(value))


def _from_file(name: str, text: str) -> list[_Statement]:
    if not text.lstrip(" ").startswith("{"):  # as Nomad tells them apart
        return list(_statements(text))
    try:
        values = json.loads(text)
        # In HCL's JSON, the key "//" holds a comment.
        return [_assignment(key, _as_hcl(value)) for key, value in values.items() if key != "//"]
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid JSON: {error}") from None


def _assignment(name: str, expression: str) -> _Statement:
    return _Statement(f"{name} = {expression}\n", f"{name} = {expression}")


def _as_hcl(value: object) -> str:
    """A value as an expression in which no string is a template."""
    text = json.dumps(value, ensure_ascii=False)
    # HCL lacks JSON's \b and \f. Other escapes are matched only to pass over them.
    spelled = {"\\b": "\\u0008", "\\f": "\\u000c", "${": "\\u0024{", "%{": "\\u0025{"}
    return re.sub(r"\\.|[$%]\{", lambda match: spelled.get(match[0], match[0]), text)


def _declared(job_text: str) -> dict[str, str]:
    """The job's variables, each with its type as written, or else its default, or else ""."""
    declared = {}
    for statement in _statements(job_text):
        if block := _DECLARATION.fullmatch(statement.code):
            matches = (_ASSIGNMENT.match(each.code) for each in _statements(block[2]))
            settings = {match[1]: match[2] for match in matches if match}
            if block[1]:
                declared[block[1]] = settings.get("type") or settings.get("default", "")
            else:
                declared |= settings
    return declared


def _statements(text: str) -> Iterator[_Statement]:
    """The text, cut at each line break that is in no bracket, string, heredoc or comment."""
    text += "\n"
    start = position = 0
    code: list[str] = []
    awaited: list[str] = []  # what closes each open bracket and string, the innermost last
    while match := (_IN_STRING if awaited[-1:] == ['"'] else _IN_CODE).match(text, position):
        piece, position = match[0], match.end()
        code.append(" " if match.lastgroup == "comment" else piece)
        if awaited[-1:] == [piece]:
            awaited.pop()
        elif match.re is _IN_CODE and piece in _CLOSING:
            awaited.append(_CLOSING[piece])
        elif piece in ("${", "%{"):
            awaited.append("}")
        elif piece == "\n" and not awaited:
            yield _Statement(text[start:position], "".join(code).strip())
            start, code = position, []
    if start < len(text):
        yield _Statement(text[start:], "")
