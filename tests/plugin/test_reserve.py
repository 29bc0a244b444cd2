import os

import grpc
import pytest
from support.cluster import HALVES
from support.drivers import needs_root
from support.gpus import set_machine
from support.podman import install_toolkit
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code

SHARED_NODES = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]


@pytest.mark.parametrize("delivery", ["runtime", "nodes", "both"])
def test_a_task_that_cannot_be_looked_up_gets_what_any_driver_may_need(simulate, launch, delivery):
    gpus = simulate("a100", "l4", mig={0: {0: "1c.3g.20gb"}})
    ids = gpus.mig_uuids(0)[1:]
    reservation = launch(gpus, device_delivery=delivery).reserve(*reversed(ids))

    expected = {"NOMAD_GPU_UUIDS": ",".join(ids), "NOMAD_GPU_DOCKER_DEVICE": "device=0:1,0:2"}
    expected |= {f"NOMAD_GPU_UUID_{each.replace('-', '_')}": each for each in ids}
    expected["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
    if delivery != "nodes":
        expected["NVIDIA_VISIBLE_DEVICES"] = ",".join(ids)
    assert dict(reservation.envs) == expected
    # Minor 1, GPU instance 1, and its second and third compute instances.
    own = ["/dev/nvidia1", *(f"/dev/nvidia-caps/nvidia-cap{n}" for n in (147, 149, 150))]
    nodes = sorted(node.task_path for node in reservation.devices)
    assert nodes == sorted(SHARED_NODES + own)
    assert all(node.permissions == "rw" for node in reservation.devices)


def test_an_index_that_the_toolkit_s_spec_gives_to_another_instance_is_not_used(simulate, launch):
    gpus = simulate("a100", "l4", mig={0: HALVES})
    first, second = gpus.mig_uuids(0)
    of_first = ["/dev/nvidia1", *(f"/dev/nvidia-caps/nvidia-cap{n}" for n in (147, 148))]
    install_toolkit(gpus, devices={"0:0": of_first, "0:1": of_first})
    plugin = launch(gpus)
    assert plugin.reserve(first).envs["NOMAD_GPU_DOCKER_DEVICE"] == "device=0:0"
    assert plugin.reserve(second).envs["NOMAD_GPU_DOCKER_DEVICE"] == f"device={second}"


def test_doctor_says_when_no_task_can_be_looked_up(simulate, launch, config_file):
    launch(simulate("l4")).devices()
    wait_until(
        "the warning", lambda: "Docker tasks get CUDA_" in nomad_gpu("doctor", status=1).stdout
    )


def test_unknown_ignored_and_parent_ids_are_refused(simulate, launch):
    gpus = simulate("a100", "l4", mig={0: HALVES})
    plugin = launch(gpus, ignored_gpu_ids=[gpus.uuid(1)])
    for wanted in ("GPU-nope", gpus.uuid(0), gpus.uuid(1)):
        with pytest.raises(grpc.RpcError, match=f"unknown device IDs: {wanted}"):
            plugin.reserve(gpus.mig_uuids(0)[0], wanted)
    assert not plugin.reserve().envs


def test_a_gpu_that_stopped_answering_is_refused_with_the_reason(simulate, launch):
    gpus = simulate("l4", "l4")
    plugin = launch(gpus)
    plugin.stats()
    with gpus.edit() as machine:
        machine.cards[0].errors["*"] = Code.GPU_IS_LOST
    plugin.wait_for_healthy([gpus.uuid(1)])
    with pytest.raises(grpc.RpcError, match="GPU is lost"):
        plugin.reserve(gpus.uuid(0))


def test_a_missing_node_is_refused_with_the_fix(simulate, launch):
    gpus = simulate("l4")
    (gpus.root / "dev/nvidia-uvm").unlink()
    with pytest.raises(grpc.RpcError, match="nvidia-modprobe -u -c 0"):
        launch(gpus, device_delivery="nodes").reserve(gpus.uuid(0))


def test_a_missing_node_does_not_fail_a_task_that_may_not_need_it(simulate, launch):
    gpus = simulate("l4")
    (gpus.root / "dev/nvidia-uvm").unlink()
    reservation = launch(gpus).reserve(gpus.uuid(0))
    assert (reservation.envs["NVIDIA_VISIBLE_DEVICES"], reservation.devices) == (gpus.uuid(0), [])


def test_an_instance_s_caps_nodes_are_made_under_an_empty_config(simulate, launch):
    gpus = simulate("a100", mig={0: {0: "3g.20gb"}})
    caps = gpus.root / "dev/nvidia-caps"
    set_machine(gpus, makes_caps_nodes=False)
    caps.mkdir()
    modprobe = gpus.root / "usr/bin/nvidia-modprobe"
    modprobe.write_text(
        f'#!/bin/sh\n[ "$1" = -f ] && : >{caps}/nvidia-cap$(sed "s/.* //" {gpus.root}$2)\n'
    )
    modprobe.chmod(0o755)
    launch(gpus).devices()
    assert sorted(node.name for node in caps.iterdir()) == ["nvidia-cap12", "nvidia-cap13"]


def test_a_missing_node_is_made_with_nvidia_modprobe(simulate, launch):
    gpus = simulate("l4")
    node = gpus.root / "dev/nvidia-uvm"
    node.unlink()
    modprobe = gpus.root / "usr/bin/nvidia-modprobe"
    modprobe.write_text(f'#!/bin/sh\n[ "$1" = -u ] && : >{node}\n')
    modprobe.chmod(0o755)
    reservation = launch(gpus, device_delivery="nodes").reserve(gpus.uuid(0))
    assert str(node) in [each.host_path for each in reservation.devices]


@needs_root
def test_a_stale_uvm_node_is_out_of_service_until_it_is_mended(simulate, launch, tmp_path):
    gpus = simulate("l4")
    set_machine(gpus, uvm_major=62)
    plugin = launch(gpus, device_delivery="nodes")
    assert "nvidia-uvm is left over" in plugin.reason(gpus.uuid(0))
    plugin.close()

    node, modprobe = gpus.root / "dev/nvidia-uvm", tmp_path / "elsewhere/nvidia-modprobe"
    modprobe.parent.mkdir()
    modprobe.write_text(f'#!/bin/sh\n[ "$1" = -u ] && rm {node} && mknod {node} c 62 0\n')
    modprobe.chmod(0o755)
    path = {"PATH": f"{modprobe.parent}:{os.environ['PATH']}"}
    assert launch(gpus, env=path, device_delivery="nodes").healthy() == {gpus.uuid(0)}


def test_only_a_device_that_can_render_gets_its_card_s_dri_nodes(simulate, launch):
    gpus = simulate("l4", "l4", "rtxpro6000", mig={2: {0: "1g.24gb", 3: "1g.24gb+gfx"}})
    gpus.load_drm()
    plugin = launch(gpus, device_delivery="nodes")

    def dri(uuid):
        return [each.task_path for each in plugin.reserve(uuid).devices if "dri" in each.task_path]

    assert dri(gpus.uuid(1)) == ["/dev/dri/card2", "/dev/dri/renderD129"]
    assert list(map(dri, gpus.mig_uuids(2))) == [[], ["/dev/dri/card3", "/dev/dri/renderD130"]]


def test_on_wsl2_a_task_gets_the_one_node_that_there_is(simulate, launch):
    gpus = simulate("3090ti")
    gpus.change(0, errors={"nvmlDeviceGetMinorNumber": Code.NOT_SUPPORTED})
    for node in (gpus.root / "dev").glob("nvidia*"):
        node.unlink()
    (gpus.root / "dev/dxg").touch()
    reservation = launch(gpus, device_delivery="nodes").reserve(gpus.uuid(0))
    assert [each.task_path for each in reservation.devices] == ["/dev/dxg"]
