import pytest

from nomad_gpu.core.explain.causes import causes
from nomad_gpu.core.explain.names import known_profiles, nearest
from nomad_gpu.core.explain.pitfalls import pitfalls
from nomad_gpu.core.offers.inventory import Attribute
from nomad_gpu.core.scheduling.cluster import Pool, Slot
from nomad_gpu.core.scheduling.job import DeviceRequest, Task
from nomad_gpu.sim.catalog import MODELS

GPU = (DeviceRequest("nvidia/gpu"),)


def pool(kind="gpu", **attributes):
    values = {name: Attribute(value) for name, value in attributes.items()}
    return Pool("node", kind, "NVIDIA L4", values, (Slot("GPU-0"),))


@pytest.mark.parametrize(
    ("task", "attributes", "fix"),
    [
        (Task("t", "exec", GPU), {}, 'device_delivery = "both"'),
        (Task("t", "exec", GPU), {"device_nodes": True}, None),
        (Task("t", "raw_exec", GPU), {}, "set_cuda_visible_devices = true"),
        (Task("t", "raw_exec", GPU), {"cuda_visible_devices": True}, None),
        (Task("t", "raw_exec", GPU, {"CUDA_VISIBLE_DEVICES": "${NOMAD_GPU_UUIDS}"}), {}, None),
        (Task("t", "docker", GPU), {}, None),
        (Task("t", "docker", GPU, env_templates="NVIDIA_VISIBLE_DEVICES=all"), {}, "Remove it"),
        (Task("t", "docker", (), {"NVIDIA_VISIBLE_DEVICES": "0"}), {}, 'add device "nvidia/gpu"'),
        (Task("t", "docker", (), {"NVIDIA_VISIBLE_DEVICES": "void"}), {}, None),
    ],
)
def test_warnings(task, attributes, fix):
    found = list(pitfalls(task, [pool(**attributes)]))
    assert [fix in each.fix for each in found] == [True] * bool(fix)


@pytest.mark.parametrize(("asked", "offered"), [("gpu", "gpu-shared"), ("gpu-memory", "gpu")])
def test_a_type_that_no_card_has(asked, offered):
    (finding,) = causes(DeviceRequest(f"nvidia/{asked}"), [pool(offered)], {})
    assert finding.fix == f'Use device "nvidia/{offered}"'


def test_a_near_name_is_never_another_product():
    models = ["NVIDIA L40S", "NVIDIA L4", "NVIDIA GeForce GTX 1080 Ti", "NVIDIA H100 PCIe"]
    assert nearest("l4", models) == "NVIDIA L4"
    assert nearest("1080ti", models) == "NVIDIA GeForce GTX 1080 Ti"
    assert nearest("NVIDIA H200 PCIe", models) is None
    assert nearest("NVIDIA L40", models) is None
    assert nearest("NVDIA L40S", models) == "NVIDIA L40S"


def test_the_profiles_in_advice_are_those_that_the_cards_have():
    for model in MODELS.values():
        plain = [profile.name for profile in model.profiles if profile.name.endswith("gb")]
        assert known_profiles(model.name) == plain
