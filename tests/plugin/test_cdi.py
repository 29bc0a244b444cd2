"""The CDI spec that the plugin keeps for Podman."""

import json

import pytest
import yaml
from support.cluster import HALVES
from support.podman import install_toolkit
from support.processes import nomad_gpu

from nomad_gpu.nvidia import cdi
from nomad_gpu.sim.nomad.agent import wait_until

CONTROL = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}


def spec_on(gpus):
    path = gpus.root / "var/run/cdi/nomad-gpu.json"
    return json.loads(path.read_text()) if path.exists() else None


def nodes_of(gpus, reservation):
    """The nodes, beside the control ones, that a runtime would give the task. None if it fails."""
    kind, name = reservation.envs["NOMAD_GPU_CDI_DEVICE"].split("=")
    spec = spec_on(gpus)
    assert spec["kind"] == kind
    assert "deviceNodes" not in spec["containerEdits"]
    for each in spec["devices"]:
        if each["name"] == name:
            paths = [node["path"] for node in each["containerEdits"]["deviceNodes"]]
            assert len(paths) == len(set(paths))
            assert set(paths) > CONTROL
            return set(paths) - CONTROL
    return None


def podman_check():
    checks = json.loads(nomad_gpu("doctor", "--json", status=None).stdout)["checks"]
    (check,) = (each for each in checks if each["name"] == "podman")
    return f"{check['result']}: {check['finding']}; {check['fix']}"


def test_names_that_tasks_were_given_mean_the_same_gpus_after_a_reboot(simulate, launch):
    gpus = simulate("l4", "l4", "l4", "l4")
    install_toolkit(gpus, folder="etc/cdi")
    plugin = launch(gpus, cdi=True, share=[{"replicas": 2}])

    def reserve(replica, *indexes):
        return plugin.reserve(*(f"{gpus.uuid(index)}::{replica}-of-2" for index in indexes))

    given = [reserve(1, 0, 1), reserve(2, 0, 2), reserve(1, 2), reserve(2, 1, 3)]
    minors = [(3, 2), (3, 1), (1,), (2, 0)]
    assert [nodes_of(gpus, each) for each in given] == [
        {f"/dev/nvidia{n}" for n in each} for each in minors
    ]

    plugin.process.kill()
    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))
    gpus.reboot()
    gpus.unplug(3)
    for index in range(3):
        gpus.change(index, minor=index)
    launch(gpus, cdi=True, share=[{"replicas": 2}]).devices()
    expected = [{f"/dev/nvidia{n}" for n in each} for each in [(0, 1), (0, 2), (2,)]]
    assert [nodes_of(gpus, each) for each in given] == [*expected, None]


def test_it_is_back_after_a_boot_at_which_the_toolkit_made_no_spec(simulate, launch, config_file):
    gpus = simulate("a100", mig={0: HALVES})
    config_file(cdi=True)
    toolkit = install_toolkit(gpus)
    plugin = launch(gpus, cdi=True)
    plugin.devices()
    edits = spec_on(gpus)["containerEdits"]
    plugin.process.kill()
    wait_until("the driver to be free", lambda: not gpus.is_open("driver"))
    gpus.reboot()
    toolkit.unlink(missing_ok=True)
    assert not gpus.mig_uuids(0)

    plugin = launch(gpus, cdi=True)
    plugin.devices()
    gpus.partition(0, HALVES)
    plugin.wait_for_healthy(gpus.mig_uuids(0))
    assert "/dev/nvidia0" in nodes_of(gpus, plugin.reserve(gpus.mig_uuids(0)[0]))
    assert spec_on(gpus)["containerEdits"] == edits
    assert podman_check().startswith("ok: its tasks get the driver's files from the plugin's copy")
    (gpus.root / "usr/lib/libcuda.so.580.95.05").unlink()
    assert "nvidia-ctk cdi generate" in podman_check()


@pytest.mark.parametrize(("more", "version"), [({}, "0.3.0"), ({"type": "bind"}, "0.4.0")])
def test_on_a_real_machine_it_has_only_what_podman_4_1_reads(simulate, monkeypatch, more, version):
    toolkit = install_toolkit(simulate("l4"))
    theirs = yaml.safe_load(toolkit.read_text())
    theirs["containerEdits"]["mounts"][0] |= more
    toolkit.write_text(yaml.safe_dump(theirs))
    edits = cdi.driver_edits(None).edits
    monkeypatch.delenv("NOMAD_GPU_SIMULATOR")
    spec = json.loads(cdi.own_spec(edits, {"GPU-1": ["/dev/nvidia0"]}))
    assert spec["cdiVersion"] == version
    assert set(spec["containerEdits"]) == {"env", "hooks", "mounts"}
    assert spec["devices"][0]["containerEdits"] == {"deviceNodes": [{"path": "/dev/nvidia0"}]}


@pytest.mark.parametrize("toolkit_stays", [True, False])
def test_an_instance_is_in_the_spec_as_soon_as_it_is_offered(simulate, launch, toolkit_stays):
    gpus = simulate("a100")
    toolkit = install_toolkit(gpus)
    plugin = launch(gpus, cdi=True)
    whole = plugin.reserve(gpus.uuid(0))
    if not toolkit_stays:
        toolkit.unlink()
    gpus.partition(0, HALVES)
    plugin.wait_for_healthy(gpus.mig_uuids(0))
    assert [each["name"] for each in spec_on(gpus)["devices"]] == gpus.mig_uuids(0)
    caps = {f"/dev/nvidia-caps/nvidia-cap{n}" for n in (21, 22)}
    assert nodes_of(gpus, plugin.reserve(gpus.mig_uuids(0)[1])) == {"/dev/nvidia0", *caps}
    assert nodes_of(gpus, whole) is None


def test_it_follows_the_toolkit_and_fails_no_reservation_without_it(simulate, launch, config_file):
    gpus = simulate("l4")
    config_file(cdi=True)
    plugin = launch(gpus, cdi=True)
    assert plugin.reserve(gpus.uuid(0)).envs["NVIDIA_VISIBLE_DEVICES"] == gpus.uuid(0)
    assert spec_on(gpus) is None
    assert len(plugin.logged("nvidia-ctk cdi generate")) == 1
    assert podman_check().startswith("fail: the NVIDIA Container Toolkit's CDI spec is not")

    for version in ("580.95.05", "590.48.01"):
        install_toolkit(gpus, version)
        wait_until("the spec", lambda version=version: version in str(spec_on(gpus)))
    assert spec_on(gpus)["containerEdits"]["hooks"][0]["path"] == "/bin/true"
    assert (gpus.root / "etc/cdi").is_dir()  # without which Podman 4.1 reads no spec
    assert podman_check().startswith("ok")
    (gpus.root / "usr/lib/libcuda.so.590.48.01").unlink()
    assert "is out of date" in podman_check()


@pytest.mark.long
@pytest.mark.own_process  # with Python's usual limit on recursion
@pytest.mark.parametrize(
    "text", [b"", b"kind: [", b"\xff\xfe", b"[" * 9000, b"#" * (2 << 20)], ids=len
)
def test_a_damaged_spec_gets_one_message(simulate, config_file, text):
    path = install_toolkit(simulate("l4"))
    config_file(cdi=True)
    path.with_name("other-vendor.yaml").write_bytes(text)
    assert podman_check().startswith("ok")
    path.write_bytes(text)
    said = podman_check()
    assert said.startswith(f"fail: {path}")
    assert "nvidia-ctk cdi generate" in said


@pytest.mark.parametrize("is_on", [True, False])
def test_a_spec_that_cannot_be_kept_up_to_date_is_removed(simulate, launch, is_on):
    gpus = simulate("l4")
    toolkit = install_toolkit(gpus)
    plugin = launch(gpus, cdi=True)
    plugin.devices()
    plugin.close()
    assert spec_on(gpus)
    if is_on:  # as after a driver upgrade
        toolkit.unlink()
        (gpus.root / "usr/lib/libcuda.so.580.95.05").unlink()
    assert ("NOMAD_GPU_CDI_DEVICE" in launch(gpus, cdi=is_on).reserve(gpus.uuid(0)).envs) == is_on
    assert spec_on(gpus) is None
