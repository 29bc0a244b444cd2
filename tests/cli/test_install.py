import subprocess

from support.processes import nomad_gpu


def test_install_says_whether_it_changed_anything(tmp_path):
    folder = tmp_path / "my plugins"
    first = nomad_gpu("install", "--plugin-dir", folder).stdout
    assert f"Wrote {folder}/nomad-gpu" in first
    assert 'plugin "nomad-gpu" {' in first
    assert "Unchanged" in nomad_gpu("install", "--plugin-dir", folder).stdout

    (folder / "nomad-gpu").chmod(0o644)
    assert "Wrote" in nomad_gpu("install", "--plugin-dir", folder).stdout
    assert [file.name for file in folder.iterdir()] == ["nomad-gpu"]


def test_the_launcher_ignores_its_environment_and_working_folder(tmp_path):
    nomad_gpu("install", "--plugin-dir", tmp_path)
    (tmp_path / "nomad_gpu.py").write_text("raise SystemExit('hijacked')")
    env = {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(["./nomad-gpu"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "a Nomad device plugin" in result.stderr


def test_another_programs_file_needs_force_and_is_kept(tmp_path):
    folder = tmp_path / "plugins"
    folder.mkdir()
    theirs = folder / "nomad-device-nvidia"
    command = ["install", "--plugin-dir", folder, "--name", theirs.name]
    for version in (b"\x7fELF one", b"\x7fELF two"):
        theirs.write_bytes(version)
        assert "--force" in nomad_gpu(*command, status=1).stderr
        assert theirs.read_bytes() == version
        assert "Kept the file" in nomad_gpu(*command, "--force").stdout

    assert list(folder.iterdir()) == [theirs]
    kept = {file.name: file.read_bytes() for file in (tmp_path / "plugins.saved").iterdir()}
    assert kept == {theirs.name: b"\x7fELF two", f"{theirs.name}.1": b"\x7fELF one"}


def test_the_folder_comes_from_the_agents_config(tmp_path):
    config = tmp_path / "agent.hcl"
    config.write_text(f'data_dir = "{tmp_path}"\nplugin "nomad-device-nvidia" {{}}')
    result = nomad_gpu("--config", config, "install")
    assert (tmp_path / "plugins/nomad-gpu").exists()
    assert 'remove the plugin "nomad-device-nvidia" block' in result.stderr


def test_wrong_usage(tmp_path):
    assert "--plugin-dir" in nomad_gpu("install", status=2).stderr
    result = nomad_gpu("install", "--plugin-dir", tmp_path, "--name", "../x", status=2)
    assert "plain file name" in result.stderr


def test_a_wrong_config_does_not_bar_the_way_back(simulate, tmp_path):
    simulate("l4")
    config = tmp_path / "agent.hcl"
    block = f'plugin "nomad-gpu" {{ config {{\n state_dir = "{tmp_path}"\n bogus = 1\n}} }}'
    config.write_text(f'data_dir = "{tmp_path}"\n{block}')
    nomad_gpu("--config", config, "install")
    assert "state_dir, bogus" in nomad_gpu("--config", config, "uninstall", "--yes").stdout
    assert list((tmp_path / "plugins").iterdir()) == []


def test_the_clients_state_dir_does_not_move_the_plugins(tmp_path):
    config = tmp_path / "agent.hcl"
    config.write_text(f'data_dir = "{tmp_path}/data"\nclient {{ state_dir = "{tmp_path}/state" }}')
    nomad_gpu("--config", config, "install")
    assert (tmp_path / "data/plugins/nomad-gpu").exists()


def test_a_relative_folder_in_the_agents_config_is_not_written_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = tmp_path / "agent.hcl"
    config.write_text('data_dir = "data"')
    assert "is relative" in nomad_gpu("--config", config, "install", status=1).stderr
    assert list(tmp_path.iterdir()) == [config]


def test_a_later_false_does_not_turn_tls_or_acls_off(tmp_path):
    for name, flag in [("1.hcl", "true"), ("2.hcl", "false")]:
        (tmp_path / name).write_text(f"tls {{ http = {flag} }} acl {{ enabled = {flag} }}")
    printed = nomad_gpu("--config", tmp_path, "install", "--plugin-dir", tmp_path / "p").stdout
    assert "https://" in printed
    assert "token_file" in printed
