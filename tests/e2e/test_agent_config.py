"""We read an agent's config as Nomad does: with the same values and merging."""

import random
import re

import trustme
from support import config_fuzz
from support.processes import nomad_gpu
from support.secured import issue

from nomad_gpu.agent.config import read_agent_config
from nomad_gpu.config import NomadAccess
from nomad_gpu.nomad.http import NomadHttp


def test_damaged_files_that_nomad_refuses_are_refused(nomad, tmp_path):
    found = list(config_fuzz.verdicts(nomad, tmp_path, seed=1, count=1500))
    missed = [theirs for _, theirs, ours in found if theirs and not ours]
    # We leave odd characters to Nomad, such as ² in a key or \/ in JSON.
    assert all(re.search("illegal char|code point", theirs) for theirs in missed)
    assert len(missed) < 10
    assert sum(1 for _, theirs, ours in found if theirs and ours) > 300
    assert sum(1 for _, theirs, ours in found if not theirs and not ours) > 150


def test_the_undamaged_samples_are_read(tmp_path):
    for sample in config_fuzz.SAMPLES[:-1]:  # Nomad refuses the last, which holds only objects
        (tmp_path / "agent.hcl").write_text(sample)
        assert config_fuzz.our_error(tmp_path / "agent.hcl") == ""


def nomads_reading(client):
    api = NomadHttp(NomadAccess(address=client.address), {})
    return api.get("/v1/agent/self", dict)["config"]


def comparable(value):
    """Nomad puts even a single block in a list, and replaces broken Unicode byte by byte."""
    if isinstance(value, list):
        values = [comparable(each) for each in value]
        return values[0] if len(values) == 1 and isinstance(values[0], dict) else values
    if isinstance(value, dict):
        return {comparable(key): comparable(each) for key, each in value.items()}
    return re.sub("\ufffd+", "\ufffd", value) if isinstance(value, str) else value


def add_damaged_plugin_blocks(nomad, folder, seed, count):
    """Leaves the files that Nomad loads, and that have only a plugin block with its own label."""
    chance = random.Random(seed)
    samples = [text for text in config_fuzz.SAMPLES if re.search(r"\bp\b", text)]
    samples = [text for text in samples if "client" not in text]
    files = [folder / f"p{number}.hcl" for number in range(count)]
    for file in files:
        file.write_bytes(
            re.sub(rb"\bp\b", file.stem.encode(), config_fuzz.damaged(chance, samples))
        )
    for file, error in zip(files, config_fuzz.nomads_errors(nomad, files), strict=True):
        unread = error or config_fuzz.our_error(file)
        if unread or list(read_agent_config([file]).plugins) != [file.stem]:
            file.unlink()


def test_damaged_plugin_blocks_have_the_values_that_nomad_gives_them(nomad, cluster):
    client = cluster.node("l4", start=False)
    add_damaged_plugin_blocks(nomad, client.config_dir, seed=1, count=600)
    cluster.start_client(client)
    theirs = {each["Name"]: each["Config"] or {} for each in nomads_reading(client)["Plugins"]}
    plugins = read_agent_config([client.config_dir]).plugins
    ours = {label: block.config for label, block in plugins.items()}
    for loaded in ("raw_exec", client.label):  # Nomad 2.0 shows their unset keys too
        del ours[loaded], theirs[loaded]
    assert len(ours) > 50
    assert comparable(ours) == comparable(theirs)


def test_files_merge_as_in_nomad(cluster):
    client = cluster.node("l4", start=False)
    state_dir = client.folder / "elsewhere"
    plugin_dir = client.folder / 'odd "${plugins}" 🚀\u00a0'
    printed = nomad_gpu("install", "--plugin-dir", plugin_dir).stdout
    files = issue(trustme.CA(), client.folder, "client")  # Nomad 2.0 reads them with TLS off too
    client.configure("certificates", {"tls": files | {"ca_file": files["cert_file"]}})
    (client.config_dir / "x.hcl").write_text(
        f"""
        {re.search("plugin_dir = .*", printed)[0]}
        tls {{ verify_https_client = true }}
        server {{ enabled = true }}
        server {{ enabled = false }} # within a file, the last one stands
        client {{
          state_dir = "{state_dir}"
          meta {{ kept = "1" emptied = "1" hex = 0X1F dot = .50 escapes = "\\033\\U0001F680" }}
        }}""",
        encoding="utf-8",
    )
    (client.config_dir / "y.hcl").write_text(
        """
        tls { verify_https_client = false }
        ports { http = 0 }
        client { enabled = false state_dir = "" meta { emptied = "" } }"""
    )
    cluster.start_client(client)
    theirs, ours = nomads_reading(client), read_agent_config([client.config_dir])
    assert ours.is_on("client", "enabled") is theirs["Client"]["Enabled"] is True
    assert (
        ours.is_on("tls", "verify_https_client") is theirs["TLSConfig"]["VerifyHTTPSClient"] is True
    )
    assert ours.is_on("server", "enabled") is theirs["Server"]["Enabled"] is False
    assert ours.get("ports", "http") == theirs["Ports"]["HTTP"]
    assert ours.get("client", "state_dir") == theirs["Client"]["StateDir"] == str(state_dir)
    assert str(ours.plugin_dir) == theirs["PluginDir"] == str(plugin_dir)
    for key in ("kept", "emptied", "hex", "dot", "escapes"):
        assert ours.get("client", "meta", key) == theirs["Client"]["Meta"][key]
