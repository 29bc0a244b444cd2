"""Nomad itself reads the variables that `explain` sends it."""

import json
import os
import subprocess

from support.processes import nomad_gpu

JOB = """
variable "names" { type = list(string) }
variables {
  suffix = "default"
}
job "j" {
  group "g" {
    task "t" {
      driver = "raw_exec"
      config { command = "/bin/true" }
      resources {
        device "nvidia/gpu" {
          constraint {
            attribute = "${device.attr.model}"
            value     = "x"
          }
        }
      }
    }
  }
  id = "${join("-", var.names)}-${var.suffix}"
}
"""


def test_values_reach_nomad_and_mistakes_get_one_message(cluster, tmp_path):
    job, file = tmp_path / "job.hcl", tmp_path / "vars.hcl"
    job.write_text(JOB)

    def explain(variables, *flags, **environ):
        file.write_text(variables)
        arguments = ("explain", job, "--json", "--var-file", file, *flags)
        return nomad_gpu(*arguments, env=cluster.env | environ, status=1)

    def job_id(*arguments, **environ):
        result = explain(*arguments, **environ)
        assert result.stdout, result.stderr
        return json.loads(result.stdout)["job"]

    several_lines = 'names = [\n  "a",\n  "b",\n]\n'
    assert job_id(several_lines, NOMAD_VAR_suffix="env") == "a-b-env"
    assert job_id(several_lines, "--var", 'names=["c"]') == "c-default"
    odd_heredoc = 'names = [<<_E\n_E\n]\nsuffix = "file"\n'
    assert job_id(odd_heredoc, "--var", "suffix=flag") == "-flag"

    assert "Nomad cannot parse the job" in explain("names = [", "--var", "suffix=x").stderr
    assert "; give it with --var NAME=VALUE" in explain("").stderr
    assert "is not UTF-8" in explain(several_lines, "--var", "suffix=\udcff").stderr
    job.write_text('job "j" {\n  id = file("x")\n}')
    assert "nomad job run -output FILE" in explain("").stderr
    job.write_text('{"ID": "\\ud800"}')
    assert "is not UTF-8" in explain("").stderr
    assert "is not UTF-8" in nomad_gpu("explain", "\udcff", env=cluster.env, status=1).stderr


SHOWS_ITS_VALUES = """
variable "text" { default = "default" }
variable "untyped" {}
variable "list" {
  type    = list(string) # not a string
  default = []
}
variables {
  map    = { a = "default" }
  number = 1
  flag   = false
}
job "j" {
  id = md5(jsonencode([var.text, var.untyped, var.list, var.map, var.number, var.flag]))
  group "g" {
    task "t" {
      driver = "raw_exec"
      config { command = "/bin/true" }
    }
  }
}
"""
FILES = {
    "a.hcl": 'text = "a" # why\r\nlist = [\r\n  "a ] ${"}"}",\r\n]\r\nnumber = 2',
    "b.vars": '/* text = "no" */ text = <<-E\n  number = 9\n  E\nmap = { a = "b" }\n',
    "c.json": r'{"text": "${c} $${c} %{c} \b\\b \u00e9", "list": ["c"], "map": {"a": "c"}}',
    "d.json": ' {"//": "a comment", "number": 2.5, "flag": true}',
}
CASES = [
    ["-var-file=a.hcl", "-var-file=b.vars"],
    ["-var-file=b.vars", "-var-file=a.hcl"],
    ["-var-file=a.hcl", "-var-file=c.json", "-var-file=d.json"],
    ["-var=text=flag", "-var-file=c.json", "-var=number=3", "-var=number=4"],
    [
        "-var=text=[1]",
        "-var=untyped={ a }",
        '-var=list=["x"]',
        '-var=map={a="x"}',
        "-var=flag=true",
    ],
]


def test_each_value_is_the_one_that_nomad_job_run_takes(nomad, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {**FILES, "job.hcl": SHOWS_ITS_VALUES}.items():
        (tmp_path / name).write_text(text)
    env = cluster.env | {"NOMAD_VAR_text": "env", "NOMAD_VAR_untyped": "[env]"}
    for flags in CASES:
        run = [nomad, "job", "run", "-output", *flags, "job.hcl"]
        theirs = subprocess.run(run, env=os.environ | env, stdout=subprocess.PIPE, check=True)
        ours = nomad_gpu(
            "explain", "job.hcl", "--json", *(f"-{flag}" for flag in flags), env=env, status=1
        )
        assert json.loads(ours.stdout)["job"] == json.loads(theirs.stdout)["Job"]["ID"]

    assert subprocess.run([*run[:-1], "-var=typo=1", "job.hcl"], env=os.environ | env).returncode
    said = nomad_gpu("explain", "job.hcl", "--var=typo=1", env=env, status=1).stderr
    assert 'the job declares no variable "typo"' in said
