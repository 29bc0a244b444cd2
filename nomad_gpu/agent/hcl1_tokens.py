"""The tokeniser for HCL 1: it cuts text into names, literals and punctuation.

It only moves forward, and a pattern that fails ends the reading, so its time is linear.
"""

import re
from collections.abc import Iterator

from nomad_gpu.agent.hcl1_strings import heredoc, is_letters_and_digits, quoted
from nomad_gpu.agent.hcl1_tree import HclSyntaxError, Slips, Token, mistake, stray_character

# As in Nomad, an exponent with no digits takes whatever character is next.
FLOAT = r"-?[0-9]+(?=[.eE])(?:\.[0-9]*)?(?:[eE][-+]?(?:[0-9]+|(?s:.)?))?|\.[0-9]+[eE]?"

_FORBIDDEN = re.compile("[\0\ue123]")  # Nomad refuses these even in a comment
_TOKEN = re.compile(
    rf"""
      (?P<blank> [ \t\r\n]+ | \#[^\n]* | //[^\n]* )
    | (?P<mark> [{{}}\[\]=,] )
    | (?P<name> [^\W\d][\w.-]* )
    | (?P<float> {FLOAT} )
    | (?P<integer> -?0[xX][0-9a-fA-F]* | -?[0-9]+ )
    """,
    re.VERBOSE,
)
_BAD_INTEGER = re.compile(r"-?0(?:[xX]$|[0-9][0-7]*[89])")
_WORD = re.compile(r"[\w.+-]{1,100}")


def tokens(text: str, slips: Slips) -> Iterator[Token]:
    """Every token in order. The last is of the kind "end"."""
    if match := _FORBIDDEN.search(text):
        raise stray_character(match[0], 1 + text.count("\n", 0, match.start()))
    start, line = 0, 1
    while start < len(text):
        if match := _TOKEN.match(text, start):
            end = match.end()
            if match.lastgroup == "mark":
                yield Token(match[0], match[0], line)
            elif match.lastgroup == "name":
                yield _name(match[0], line)
            elif match.lastgroup != "blank":
                yield _number(match, line, slips)
            elif "\r" in match[0].strip():
                cause = "this comment runs on, because a carriage return alone ends no line"
                slips.add(line, cause, "save the file with Unix line endings")
        elif text.startswith('"', start):
            value, end = quoted(text, start, line, slips, is_json=False)
            yield Token("string", value, line)
        elif text.startswith("<<", start):
            value, end = heredoc(text, start, line)
            yield Token("heredoc", value, line)
        elif text.startswith("/*", start):
            end = _comment_end(text, start, line)
        elif match := _WORD.match(text, start):
            raise needs_quotes(match[0], line)
        else:
            raise stray_character(text[start], line)
        line += text.count("\n", start, end)
        start = end
    yield Token("end", "", line)


def needs_quotes(word: str, line: int) -> HclSyntaxError:
    return mistake(line, f'{word[:100]} needs quotes: "{word[:100]}"', fix="")


def _name(word: str, line: int) -> Token:
    if not is_letters_and_digits(word):
        raise needs_quotes(word, line)
    return Token("bool" if word in ("true", "false") else "name", word, line)


def _number(match: re.Match[str], line: int, slips: Slips) -> Token:
    """A number ends where it stops being one: to Nomad, `30m` is 30 and then the key `m`."""
    kind = "float" if match["float"] else "integer"
    rest = _WORD.match(match.string, match.end())
    word = match[0] + (rest[0] if rest else "")
    if kind == "integer" and _BAD_INTEGER.match(match[0]):
        raise needs_quotes(word, line)
    if rest:
        slips.append(needs_quotes(word, line).problem)
    return Token(kind, match[0], line)


def _comment_end(text: str, start: int, line: int) -> int:
    close = text.find("*/", start + 2)
    if close < 0:
        raise mistake(line, "this comment is never closed", "end it with */")
    return close + 2
