"""Reads HCL 1, the language of Nomad's agent config, with an HCL 2 parser.

HCL 1 allows quoted, dotted and repeated keys, commas after attributes, and several attributes on a
line. So the text is first rewritten as one HCL 2 object, in which every key and value is a
numbered placeholder.
"""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

import hcl2
from lark.exceptions import UnexpectedInput

_TOKEN = re.compile(
    r"""
      (?P<skip> \s+ | (?:\#|//)[^\n]* | /\*.*?\*/ )
    | (?P<heredoc> <<-?(?P<tag>\w+)[ \t]*\n (?P<body>(?:[^\n]*\n)*?) [ \t]*(?P=tag)[ \t]*(?:\n|$) )
    | (?P<string> "(?: \\. | \$\{(?:[^{}]|\{[^{}]*\})*\} | [^"\\\n] )*" )
    | (?P<word> [\w.+-]+ )
    | (?P<mark> [{}\[\]=,] )
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\$\{[^}]*\}|\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)")
_ESCAPED = dict(zip('abfnrtv\\"', '\a\b\f\n\r\t\v\\"', strict=True))
_DEEPEST = 32


class HclSyntaxError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class Body(dict[str, Any]):
    """A block's contents. As in Nomad, repeated blocks make a list and repeated lists join."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        for key, value in pairs:
            earlier = self.get(key)
            if isinstance(value, dict) and isinstance(earlier, dict | list):
                value = [*earlier, value] if isinstance(earlier, list) else [earlier, value]
            elif isinstance(value, list) and isinstance(earlier, list):
                value = earlier + value
            self[key] = value


def loads(text: str) -> Body:
    rewriter = _Rewriter()
    for line, kind, token in _tokens(text):
        rewriter.add(line, kind, token)
    if rewriter.open:
        raise HclSyntaxError(rewriter.open[-1][0], "this bracket is never closed")
    if rewriter.keys:
        raise HclSyntaxError(rewriter.lines[-1], "a key needs `= value` or a { block } after it")
    try:
        parsed = hcl2.loads("root = {\n" + "\n".join(rewriter.output) + "\n}\n")
    except UnexpectedInput as error:
        line = rewriter.lines[min(max(error.line - 2, 0), len(rewriter.lines) - 1)]
        raise HclSyntaxError(line, "expected `key = value` or a { block }") from None
    return rewriter.restore_body(parsed["root"])


def _tokens(text: str) -> Iterator[tuple[int, str, str]]:
    position, line = 0, 1
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None:
            char = text[position]
            problem = "this string is never closed" if char == '"' else f"unexpected {char!r}"
            raise HclSyntaxError(line, problem)
        if match["heredoc"]:
            indented = match[0].startswith("<<-")
            yield line, "string", textwrap.dedent(match["body"]) if indented else match["body"]
        elif match["string"]:
            yield line, "string", _unescaped(line, match[0][1:-1])
        elif not match["skip"]:
            yield line, match["mark"] or "word", match[0]
        position, line = match.end(), line + match[0].count("\n")


def _unescaped(line: int, text: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        if len(match[1]) > 1:
            return chr(int(match[1][1:], 16))
        if match[1] not in _ESCAPED:
            raise HclSyntaxError(line, f"{match[0]} is no escape; write a backslash as two")
        return _ESCAPED[match[1]]

    return _ESCAPE.sub(replacement, text)


def _literal(line: int, word: str) -> bool | int | float:
    if word in ("true", "false"):
        return word == "true"
    if re.fullmatch(r"-?(\d{1,18}|0x[0-9a-fA-F]{1,15})", word):
        return int(word, 16 if "x" in word else 10)
    if re.fullmatch(r"-?\d+\.?\d*([eE][-+]?\d+)?", word):
        return float(word)
    raise HclSyntaxError(line, f'{word} needs quotes: "{word}"')


class _Rewriter:
    def __init__(self) -> None:
        self.output: list[str] = []
        self.lines: list[int] = []  # the source line of each output line
        self.open: list[tuple[int, str, int]] = []  # line, bracket, how many labels it closes
        self.keys = 0  # a key and its labels, not yet given a value
        self._assigning = False
        self._values: list[object] = []

    def add(self, line: int, kind: str, token: str) -> None:
        in_list = bool(self.open) and self.open[-1][1] == "["
        wants_value = self._assigning or in_list
        if kind in ("word", "string") and not wants_value:
            self._values.append(token)
            key = f"k{len(self._values) - 1} ="
            if self.keys:
                self.output[-1] += f" {{ {key}"
            else:
                self._new_line(line, key)
            self.keys += 1
        elif kind == "=" and self.keys == 1 and not self._assigning:
            self._assigning = True
        elif kind in ("word", "string") or (kind == "[" and wants_value):
            if kind == "[":
                self._open(line, kind)
            else:
                self._values.append(token if kind == "string" else _literal(line, token))
                self._value(line, f"{len(self._values) - 1}" + ("" if in_list else ","))
        elif kind == "{" and (self.keys or in_list):
            self._open(line, kind)
        elif kind in "}]" and not self.keys and self.open and self.open[-1][1] + kind in "{}[]":
            labels = self.open.pop()[2]
            in_list = bool(self.open) and self.open[-1][1] == "["
            self._new_line(line, kind + "}" * labels + ("" if in_list else ","))
        elif kind == "," and not self.keys:
            if in_list:
                self._new_line(line, ",")
        elif self.keys and not self._assigning:
            raise HclSyntaxError(self.lines[-1], "a key needs `= value` or a { block } after it")
        else:
            raise HclSyntaxError(line, f"unexpected {token!r}")

    def _open(self, line: int, bracket: str) -> None:
        self.open.append((line, bracket, max(self.keys - 1, 0)))
        if sum(1 + labels for _, _, labels in self.open) > _DEEPEST:
            raise HclSyntaxError(line, f"blocks are nested more than {_DEEPEST} deep")
        self._value(line, bracket)

    def _value(self, line: int, text: str) -> None:
        if self.keys:
            self.output[-1] += f" {text}"
        else:
            self._new_line(line, text)
        self.keys, self._assigning = 0, False

    def _new_line(self, line: int, text: str) -> None:
        self.output.append(text)
        self.lines.append(line)

    def restore_body(self, parsed: dict[str, Any]) -> Body:
        pairs = parsed.items()
        return Body([(str(self._values[int(k[1:])]), self._restore(v)) for k, v in pairs])

    def _restore(self, parsed: Any) -> Any:
        if isinstance(parsed, dict):
            return self.restore_body(parsed)
        if isinstance(parsed, list):
            return [self._restore(item) for item in parsed]
        return self._values[parsed]
