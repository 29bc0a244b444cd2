import pytest

from nomad_gpu.cli.job_variables import joined_variables
from nomad_gpu.errors import ConfigError

ENVIRON = {"NOMAD_VAR_a": "env", "NOMAD_VAR_secret": "x", "a": "no prefix"}
ODD_HEREDOC = "z = <<_E\n_E\n"


def lines(job="", file="", flags=None, environ=None):
    joined, _ = joined_variables(job, [("file", file)], flags or {}, environ or {})
    return [line.strip() for line in joined.splitlines() if line.strip()]


@pytest.mark.parametrize(
    "job",
    [
        'variable "a" {}',
        "variable a {\n  type = string\n}",
        "variables {\n  a = 1\n}",
        '# variable "secret" {}\nvariable "a" {}',
        'variable "a" {}\njob "j" {\n  t = <<E\nvariable "secret" {}\nE\n}',
        ODD_HEREDOC + 'variable "a" {}',
        'variable "a" {}\n' + "# long\n" * 20_000,
    ],
    ids=lambda job: job[:30],
)
def test_only_declared_variables_come_from_the_environment(job):
    assert lines(job, environ=ENVIRON) == ['a = "env"']


def test_a_flag_beats_the_file_and_the_file_beats_the_environment():
    job = 'variable "a" {}'
    assert lines(job, 'a = "file"', environ=ENVIRON) == ['a = "file"']
    assert lines(job, 'a = "file"', {"a": "flag"}, ENVIRON) == ['a = "flag"']


@pytest.mark.parametrize(
    "old", ["  a = 1", "a = [\n  1,\n]", "a = {\n  b = 1\n}", "a = <<E\nb = 1\nE", "a = (1 +\n2)"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_flag_replaces_the_whole_value_and_moves_no_line(old, newline):
    file = f"{old}\nc = 2".replace("\n", newline)
    job = 'variable "a" { type = list(number) }'
    assert lines(job, file, {"a": "[3]"}) == ["c = 2", "a = [3]"]
    joined, _ = joined_variables(job, [("file", file)], {"a": "[3]"}, {"NOMAD_VAR_a": "[]"})
    assert joined.splitlines().index("c = 2") == file.splitlines().index("c = 2")


@pytest.mark.parametrize("file", ["m = {\na = 1\n}", "m = <<E\na = 1\nE", "/*\na = 1\n*/"])
def test_what_only_looks_like_an_assignment_is_left_alone(file):
    assert lines('variable "a" {}', file, environ=ENVIRON) == [*file.split("\n"), 'a = "env"']
    assert lines(file=file, flags={"a": "flag"}) == [*file.split("\n"), 'a = "flag"']


@pytest.mark.parametrize("odd", [ODD_HEREDOC, 'z = "$${"\n', "z = = ]\n"])
def test_an_odd_statement_hides_no_later_one(odd):
    assert lines(file=odd + 'a = "}"', flags={"a": "2"}) == [*odd.splitlines(), 'a = "2"']


def test_a_string_is_never_a_template():
    assert lines(flags={"a": '"${b}%{c}'}) == [r'a = "\"\u0024{b}\u0025{c}"']


def test_what_is_never_closed_is_left_for_nomad_to_refuse():
    assert lines(file="a = [\nb = 1", flags={"a": "2"}) == ["a = [", "b = 1", 'a = "2"']


def test_names_that_the_job_does_not_declare_are_given_back():
    files = [("one", "a = 1\nb = 2"), ("two", '{"c": 3, "//": "a comment"}')]
    assert joined_variables('variable "a" {}', files, {"d": "4"}, ENVIRON)[1] == ["b", "c", "d"]


def test_a_damaged_json_file_is_named():
    with pytest.raises(ConfigError, match=r"vars\.json is not valid JSON: .* line 2"):
        joined_variables("", [("vars.json", '{"a": 1\n"b": 2}')], {}, {})
