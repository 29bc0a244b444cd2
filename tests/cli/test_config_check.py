import json
import subprocess

import pytest
from support.processes import REPOSITORY, nomad_gpu

AGENT = 'data_dir = "/var/lib/nomad"\nclient { enabled = true }\n'
AS_PEOPLE_WRITE_IT = {
    "habits.hcl": """
        client {
          enabled = true,
          options { "driver.raw_exec.enable" = "1" }
          meta { gpu.rack = "a" }
        }
        plugin "nomad-gpu" { config = { enabled = "false", nomad { address = "http://a:1" } } }""",
    "windows.hcl": "plugin nomad-gpu {\r\n config {\r\n  enabled = false\r\n  nomad = {\r\n"
    '   address = "http://a:1"\r\n  }\r\n }\r\n}',
    "maps.json": '{"plugin": {"nomad-gpu": {"config": '
    '{"enabled": false, "nomad": {"address": "http://a:1"}}}}}',
    "commas.json": '{"Plugin": {"nomad-gpu": {"Config": '
    '{"enabled": false, "nomad": {"address": "http://a:1",},}}},}',
    "lists.json": '{"plugin": [{"nomad-gpu": [{"config": '
    '[{"enabled": false, "nomad": [{"address": "http://a:1"}]}]}]}]}',
}


def checked(path):
    return json.loads(nomad_gpu("--config", path, "config", "check", "--json").stdout)["config"]


@pytest.mark.parametrize("name", AS_PEOPLE_WRITE_IT)
def test_reads_what_nomad_reads(tmp_path, nomad, name):
    (tmp_path / "agent.hcl").write_text(AGENT)
    (tmp_path / name).write_text(AS_PEOPLE_WRITE_IT[name])
    subprocess.run([nomad, "config", "validate", tmp_path], check=True)
    config = checked(tmp_path)
    assert (config["enabled"], config["nomad"]["address"]) == (False, "http://a:1")


def test_a_later_file_replaces_the_config_unless_its_own_is_empty(tmp_path):
    block = 'plugin "nomad-gpu" {{ config {{ {} }} }}'.format
    (tmp_path / "1.hcl").write_text(block("enabled = false"))
    (tmp_path / "2.hcl").write_text(block('state_dir = "/two"'))
    (tmp_path / "3.hcl").write_text(block(""))
    (tmp_path / "4.hcl.bak").write_text("not read")
    (tmp_path / "nomad.env").write_text("NOT=read")
    config = checked(tmp_path)
    assert (config["enabled"], config["state_dir"]) == (True, "/two")


def test_any_label_counts_once_its_launcher_is_installed(tmp_path):
    config = tmp_path / "agent.hcl"
    config.write_text(f'plugin_dir = "{tmp_path}"\nplugin "nvidia" {{}}')
    refusal = nomad_gpu("--config", config, "config", "check", status=1).stderr
    assert "install --name nvidia" in refusal
    nomad_gpu("--config", config, "install", "--name", "nvidia")
    assert "is valid" in nomad_gpu("--config", config, "config", "check").stdout


def test_the_example_agent_config_is_valid():
    assert checked(REPOSITORY / "example-jobs/agent.hcl")["device_delivery"] == "both"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b'plugin "nomad-gpu" { config { enabled = 3 } }', "enabled = 3: must be true or false"),
        (b'plugin "nomad-gpu" { enabled = true }', "must be inside config"),
        (b'plugin "nomad-gpu" {\n', "line 1: this bracket is never closed"),
        (b'{"plugin": ]', "line 1: invalid JSON"),
        (b'plugin "nomad-gpu" { config { state_dir = "/${x}" } }', "does not fill in ${x}"),
        (b'data_dir = "C:\\data"', "is no escape"),
        (b"\xef\xbb\xbfclient {}", "byte order mark"),
        (b"client {}", "no block for nomad-gpu"),
        ("a = 1".encode("utf-16"), "save it as UTF-8"),
        (b'data_dir = "' + b"${a}/" * 50_000, "this string is never closed"),
        (b'{"data_dir": "' + b'\\"' * 120_000, "Unterminated string"),
        (b'{"a": ' * 40_000, "nested more than 32 deep"),
        (b'{"a": ' + b"[" * 250_000, "nested more than 32 deep"),
        (b'{"a": [[1]]}', "a list in JSON cannot hold true, false or a list"),
        (b"// a note\n{}", "in a JSON file remove all that is above"),
        (b'region = "caf\xe9"', "save it as UTF-8"),
        (rb'{"region": "\ud800"}', r"\ud800 is not valid Unicode"),
        (b'{"region": \0}', "line 1: invalid JSON at column 12"),
        (rb'data_dir = "/a\000"', "data_dir has a NUL character"),
        (b'client { enabled = "yes" }', "client.enabled cannot be 'yes'; write true or false"),
        (b"#" * 300_000, "over 256 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_message(tmp_path, contents, message):
    (tmp_path / "agent.hcl").write_bytes(contents)
    error = nomad_gpu("--config", tmp_path, "config", "check", status=1).stderr
    assert message in error
    assert error.count("\n") == 1


def test_a_missing_path_is_an_error(tmp_path):
    error = nomad_gpu("--config", tmp_path / "nope", "config", "check", status=1).stderr
    assert "No such file" in error


def test_a_valid_block_that_would_not_work_gets_warnings(tmp_path):
    config = tmp_path / "agent.hcl"
    config.write_text(
        f'data_dir = "{tmp_path}"\nplugin nomad-gpu {{}}\nplugin nomad-device-nvidia {{}}'
    )
    warnings = nomad_gpu("--config", config, "config", "check").stderr
    assert "two plugins will offer the same GPUs" in warnings
    assert "run `nomad-gpu install --name nomad-gpu`" in warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('client { state_dir = "state" }', 'the relative client.state_dir "state"'),
        ("tls {}\nTLS {}", "line 2: Nomad refuses a second tls; merge it with the one on line 1"),
        ("client { meta {} meta {} }", "a second client.meta"),
        ('plugin_dir = "./plugins"', 'the relative plugin_dir "./plugins"'),
        ('client { meta { "gpu..layout" = "off" } }', 'the meta key "gpu..layout"'),
        ('{"plugin": {"p": {"config": {"a": {"b": 1}, "c": {"d": 2}}}}}', "holds only objects"),
    ],
)
def test_what_would_stop_nomad_is_an_error(tmp_path, nomad, text, message):
    (tmp_path / "agent.hcl").write_text(AGENT + "plugin nomad-gpu {}")
    (tmp_path / "more.hcl").write_text(text)
    assert subprocess.run([nomad, "config", "validate", tmp_path]).returncode == 1
    result = nomad_gpu("--config", tmp_path, "config", "check", "--json", status=1)
    assert message in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (r'client { meta { a = "\udc00" } }', "line 1: an escape in this string is not valid"),
        (r'client { meta { a = "\xff" } }', "line 1: an escape in this string is not valid"),
        ("# a note\rclient {}\r", "line 1: this comment runs on"),
        ('{"region": "eu"\n"plugin_dir": "/lost"}', "line 2: invalid JSON at column 1"),
    ],
)
def test_what_nomad_misreads_in_silence_is_refused(tmp_path, nomad, text, error):
    (tmp_path / "agent.hcl").write_text(AGENT + "plugin nomad-gpu {}")
    (tmp_path / "more.hcl").write_text(text)
    subprocess.run([nomad, "config", "validate", tmp_path], check=True)
    said = nomad_gpu("--config", tmp_path, "config", "check", status=1).stderr
    assert f"more.hcl, {error}" in said


def test_an_ignored_id_that_can_never_match_is_named(tmp_path):
    uuid = "0a1b2c3d-1111-2222-3333-44445555eeee"
    gpu, mig = f"GPU-{uuid}", f"MIG-{uuid}"
    advice = {
        "0": "whole UUIDs",
        "": "whole UUIDs",
        "GPU-0a1b2c3d": "whole UUIDs",
        "GPU-*": "whole UUIDs",
        "00000000:07:00.0": "whole UUIDs",
        uuid: "except on a Jetson",
        gpu.upper(): f'write "{gpu}"',
        mig.lower(): f'write "{mig}"',
        f"{gpu} ": f'write "{gpu}"',
        f"{gpu},{mig}": f'write "{gpu}", "{mig}"',
    }
    entries = json.dumps([gpu, mig, f"MIG-{gpu}/1/0", *advice])
    config = tmp_path / "agent.hcl"
    config.write_text(f"plugin nomad-gpu {{ config {{ ignored_gpu_ids = {entries} }} }}")
    warnings = nomad_gpu("--config", config, "config", "check").stderr.splitlines()
    for warning, (entry, fix) in zip(warnings, advice.items(), strict=True):
        assert f'ignored_gpu_ids entry "{entry}" can never match' in warning
        assert fix in warning
