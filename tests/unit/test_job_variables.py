import subprocess
import sys

import pytest

from nomad_gpu.cli.job_variables import joined_variables

ENVIRON = {"NOMAD_VAR_a": "env", "NOMAD_VAR_secret": "x", "a": "no prefix"}
BEYOND_THE_LIBRARY = "z = <<_E\n_E\n"


def lines(job="", file="", flags=None, environ=None):
    joined = joined_variables(job, file, flags or {}, environ or {})
    return [line.strip() for line in joined.splitlines() if line.strip()]


@pytest.mark.parametrize(
    "job",
    [
        'variable "a" {}',
        "variable a {\n  type = string\n}",
        "variables {\n  a = 1\n}",
        '# variable "secret" {}\nvariable "a" {}',
        'variable "a" {}\njob "j" {\n  t = <<E\nvariable "secret" {}\nE\n}',
        BEYOND_THE_LIBRARY + 'variable "a" {}',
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
    "old", ["  a = 1", "a = [\n  1,\n]", "a = {\n  b = 1\n}", "a = <<E\nb = 1\nE", "a = 1 +\n2"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_flag_replaces_the_whole_value_and_moves_no_line(old, newline):
    file = f"{old}\nc = 2".replace("\n", newline)
    assert lines(file=file, flags={"a": "[3]"}) == ["c = 2", "a = [3]"]
    joined = joined_variables("", file, {"a": "[3]"}, {})
    assert joined.splitlines().index("c = 2") == file.splitlines().index("c = 2")


@pytest.mark.parametrize("file", ["m = {\na = 1\n}", "m = <<E\na = 1\nE", "/*\na = 1\n*/"])
def test_what_only_looks_like_an_assignment_is_left_alone(file):
    assert lines('variable "a" {}', file, environ=ENVIRON) == [*file.split("\n"), 'a = "env"']
    assert lines(file=file, flags={"a": "flag"}) == [*file.split("\n"), 'a = "flag"']


@pytest.mark.parametrize("odd", [BEYOND_THE_LIBRARY, 'z = "$${"\n', "z = = ]\n"])
def test_a_file_that_the_library_cannot_read_is_taken_line_by_line(odd):
    assert lines(file=odd + 'a = "}"', flags={"a": "2"}) == [*odd.splitlines(), 'a = "2"']


def test_a_string_is_never_a_template():
    assert lines(flags={"a": '"${b}%{c}'}) == [r'a = "\"$${b}%%{c}"']


def test_the_library_is_not_loaded_until_it_is_needed():
    script = """
import sys
import nomad_gpu.agent.config, nomad_gpu.cli.explain
from nomad_gpu.cli.job_variables import joined_variables
joined_variables('variable "a" {}', "a = 1", {}, {"NOMAD_VAR_other": "1"})
joined_variables('variable "a" {}', "", {"a": "1"}, {})
assert not {"hcl2", "lark"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
