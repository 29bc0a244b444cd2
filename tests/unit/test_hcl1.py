import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import hcl
from support.config_fuzz import nomads_errors

from nomad_gpu.agent.hcl1_tokens import HclSyntaxError, literal


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ('a { "b.c" = "1" d.e = 2, }', {"a": {"b.c": "1", "d.e": 2}}),
        ('a "x" y { b = true }', {"a": {"x": {"y": {"b": True}}}}),
        ("a = { b { c = -1.5 } }", {"a": {"b": {"c": -1.5}}}),
        ("a\n{\nb =\n 1\n}", {"a": {"b": 1}}),
        ("a {} a { b = 1 } a {}", {"a": [{}, {"b": 1}, {}]}),
        ("a = 1\na = 2", {"a": 2}),
        ("a = [1]\na = [2]", {"a": [1, 2]}),
        ('a = [\n"x", # why\n"y",\n]', {"a": ["x", "y"]}),
        ("a = [{ b = 1 }, { b = [] }]", {"a": [{"b": 1}, {"b": []}]}),
        ('/* a = 1 */ b = "#//" // c', {"b": "#//"}),
        (r'a = "q\"\\\n\u00e9"', {"a": 'q"\\\né'}),
        ('a = "${f("x")} {{ y }}"', {"a": '${f("x")} {{ y }}'}),
        ("a = <<EOT\n{ x\nEOT\nb = <<-E\n  y\n  E\n", {"a": "{ x\n", "b": "y\n"}),
    ],
)
def test_reads(text, expected):
    assert hcl.loads(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\na {\n b = 1", "line 2: this bracket is never closed"),
        ('a = "x\n', "line 1: this string is never closed"),
        ("a = 1\n}", "line 2: unexpected '}'"),
        ("a {\n b\n}", "line 2: a key needs"),
        ("\n\na = index", 'line 3: index needs quotes: "index"'),
        ('a = [\n"x"\n"y"]', "line [23]: expected"),
        ("a = “x”", "line 1: unexpected '“'"),
        ("a {" * 100, "nested more than"),
    ],
)
def test_names_the_line_of_a_mistake(text, message):
    with pytest.raises(HclSyntaxError, match=message):
        hcl.loads(text)


NOMAD_READS = [
    ("a = 0X7d00", 32000),
    ("a = -0x10", -16),
    ("a = 010", 8),
    ("a = .25", 0.25),
    ("a = 1.e2", 100.0),
    ("a = [,1,,2,]", [1, 2]),
    ("a = [[1] [2]]", [[1], [2]]),
    (r'a = "\101\x42\u0043\U0001F680"', "ABC🚀"),
    (r'a = "\303\xa9"', "é"),
    ('a = "${ {{ "\n" }} \\n}\\n"', '${ {{ "\n" }} \\n}\n'),
    ("a = <<-E\n    x\n   E y\n  E", "  x\n E y\n"),
    ("a = <<-E\n x\n  E", " x\n"),
    ("a /* 1 */ = /**/ 2", 2),
]
NOMAD_REFUSES = [
    ("a =\u00a01", "replace it with an ordinary space"),
    ("a = 1 # \0", r"unexpected '\x00'"),
    ('a = "' + "${b} " * 60, "this string is never closed"),
    ('a = "${b"', "close its ${ with }"),
    (r'a = "\u12"', r"\u is no escape"),
    (r'a = "${\d}"', r"\d is no escape"),
    ("a = 1 /* b", "this comment is never closed"),
    ("a = <<E\nx\nE ", "this heredoc is never closed"),
    ("a = <<-E\nx\nE", "end it with E, indented"),
    ("a = <<E \nE", "no proper tag"),
    ("a = 10.0.0.1", 'needs quotes: "10.0.0.1"'),
    ("a = 30m", 'needs quotes: "30m"'),
    ("a = 018", "needs quotes"),
    ("a = 08", "with no 0 in front"),
    ("a = 1e999", "a number such as 1.5"),
    ("a = " + "9" * 5000, "up to 18 digits"),
    (r'a = "\U00110000"', "is not valid Unicode"),
    ("1a = 1", "needs quotes"),
    ("true = 1", "needs quotes"),
    ("a = 1,, b = 2", "unexpected ','"),
    ("a b = 1", "a key needs"),
    ("a = [1", "add its ]"),
]


def nomad_parses(nomad, file, text):
    file.write_text(f"plugin p {{ config {{\n{text}}} }}", encoding="utf-8")
    return nomads_errors(nomad, [file]) == [""]


@pytest.mark.parametrize(("text", "value"), NOMAD_READS, ids=lambda each: ascii(each)[:30])
def test_reads_the_odd_things_that_nomad_reads(nomad, tmp_path, text, value):
    assert nomad_parses(nomad, tmp_path / "agent.hcl", text + "\n")
    assert hcl.loads(text + "\n") == {"a": value}


@pytest.mark.parametrize(("text", "message"), NOMAD_REFUSES, ids=lambda each: ascii(each)[:30])
def test_refuses_what_nomad_refuses(nomad, tmp_path, text, message):
    assert not nomad_parses(nomad, tmp_path / "agent.hcl", text + "\n")
    with pytest.raises(HclSyntaxError) as caught:
        hcl.loads(text + "\n")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "nested",
    [
        lambda depth: "a {" * depth + "}" * depth,
        lambda depth: "a = " + "[" * depth + "]" * depth,
        lambda depth: "a " * depth + "{}",
    ],
    ids=["blocks", "lists", "labels"],
)
def test_nesting_ends_at_32(nested):
    assert hcl.loads(nested(32))
    for depth in (33, 5000):
        with pytest.raises(HclSyntaxError, match="nested more than 32 deep"):
            hcl.loads(nested(depth))


def test_lines_are_counted_through_comments_strings_and_heredocs():
    with pytest.raises(HclSyntaxError, match="line 7: "):
        hcl.loads('/*\n*/ a = "${\n}"\nb = <<E\nx\nE\n;')


@given(st.text(st.sampled_from('${}"\\\n') | st.characters(codec="utf-8")))
def test_any_text_can_be_written_as_a_string(text):
    assert hcl.loads(f"a = {literal(text)}") == {"a": text}


words = st.text("ab.-_ #/{}=,", min_size=1, max_size=5)
bodies = st.recursive(
    st.booleans() | st.integers(-99, 99) | words | st.lists(words, max_size=2),
    lambda inner: st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)


@given(
    st.dictionaries(words, bodies, max_size=3), st.sampled_from(["\n", " ", ",\n"]), st.booleans()
)
def test_any_way_of_writing_a_body_reads_the_same(body, separator, assign_blocks):
    def write(body):
        return separator.join(
            f"{json.dumps(key)} {'=' * assign_blocks} {{ {write(value)} }}"
            if isinstance(value, dict)
            else f"{json.dumps(key)} = {json.dumps(value)}"
            for key, value in body.items()
        )

    assert hcl.loads(write(body)) == body


@given(
    st.lists(st.sampled_from(["a", '"b"', "1", "=", "{", "}", "[", "]", ",", "\n"]), max_size=12)
)
def test_any_text_gives_a_body_or_a_syntax_error(tokens):
    with suppress(HclSyntaxError):
        assert isinstance(hcl.loads(" ".join(tokens)), dict)
