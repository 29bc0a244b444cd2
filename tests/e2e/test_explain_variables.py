"""Nomad itself reads the variables that `explain` sends it."""

import json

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
    beyond_the_library = 'names = [<<_E\n_E\n]\nsuffix = "file"\n'
    assert job_id(beyond_the_library, "--var", "suffix=flag") == "-flag"

    assert "Nomad cannot parse the job" in explain("names = [", "--var", "suffix=x").stderr
    assert "; give it with --var NAME=VALUE" in explain("").stderr
    assert "is not UTF-8" in explain(several_lines, "--var", "suffix=\udcff").stderr
    job.write_text('job "j" {\n  id = file("x")\n}')
    assert "nomad job run -output FILE" in explain("").stderr
    job.write_text('{"ID": "\\ud800"}')
    assert "is not UTF-8" in explain("").stderr
    assert "is not UTF-8" in nomad_gpu("explain", "\udcff", env=cluster.env, status=1).stderr
