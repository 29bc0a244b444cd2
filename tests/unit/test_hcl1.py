import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nomad_gpu.agent import hcl1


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
        ("a = <<EOT\n{ x\nEOT\nb = <<-E\n  y\n  E", {"a": "{ x\n", "b": "y\n"}),
    ],
)
def test_reads(text, expected):
    assert hcl1.loads(text) == expected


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
    with pytest.raises(hcl1.HclSyntaxError, match=message):
        hcl1.loads(text)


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

    assert hcl1.loads(write(body)) == body


@given(
    st.lists(st.sampled_from(["a", '"b"', "1", "=", "{", "}", "[", "]", ",", "\n"]), max_size=12)
)
def test_any_text_gives_a_body_or_a_syntax_error(tokens):
    with suppress(hcl1.HclSyntaxError):
        assert isinstance(hcl1.loads(" ".join(tokens)), dict)
