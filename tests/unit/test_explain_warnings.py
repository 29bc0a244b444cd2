"""What `explain` warns of in a job that may be placed all the same."""

from dataclasses import replace

import pytest
from support.pools import A100, ask, mig, replicas, rule, units, whole

from nomad_gpu.cluster.explain import no_effect
from nomad_gpu.cluster.explain.names import respelled
from nomad_gpu.cluster.explain.pitfalls import pitfalls
from nomad_gpu.cluster.job import Affinity, Constraint, DriverConfig, Task, TaskGroup
from nomad_gpu.cluster.node import Node

L4, GPU = "NVIDIA L4", (ask(),)
NVIDIA, CUDA = "NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
NODES, CONFINED = {"device_nodes": True}, {"cuda_visible_devices": True}
BY_NODES = {"device_delivery": "nodes"}
CDI_DEVICE = "${NOMAD_GPU_CDI_DEVICE}"
OTHERS = "other jobs' GPUs"


def task(driver, requests=(), env=None, template="", **config):
    return Task("t", driver, requests, env or {}, template, DriverConfig(**config))


def assert_says(findings, text):
    """There is one finding with that text, or none if there is no text."""
    said = [f"{each.problem} {each.fix}" for each in findings]
    assert len(said) == (1 if text else 0), said
    assert text in "".join(said)


@pytest.mark.parametrize(
    ("written", "attributes", "said"),
    [
        (task("docker"), {}, ""),
        (task("docker", runtime="nvidia"), {}, OTHERS),
        (task("docker", runtime="nvidia", env={NVIDIA: "all"}), {}, OTHERS),
        (task("docker", runtime="nvidia", env={NVIDIA: "void"}), {}, ""),
        (task("docker", runtime="nvidia", template=f"{NVIDIA}=none"), {}, ""),
        (task("docker", runtime="runsc"), {}, ""),
        (task("docker", env={NVIDIA: "0"}), {}, 'add device "nvidia/gpu"'),
        (task("docker", env={CUDA: "0"}), {}, "gives it no GPU"),
        (task("docker", privileged=True), {}, OTHERS),
        (task("docker", devices=("/dev/nvidia0",)), {}, OTHERS),
        (task("docker", devices=("/dev/fuse", "/dev/nvidiactl")), {}, ""),
        (task("podman", devices=("nvidia.com/gpu=all",)), {}, OTHERS),
        (task("podman", GPU, devices=(CDI_DEVICE,)), {"cdi": True}, ""),
        (task("podman", GPU), {"cdi": True}, f'Add devices = ["{CDI_DEVICE}"]'),
        (task("podman", GPU, devices=(CDI_DEVICE,)), NODES, "Set cdi = true"),
        (task("podman", devices=(CDI_DEVICE,)), {}, "fails to start"),
        (task("exec2", GPU, unveiled=("/dev/",)), CONFINED, ""),
        (task("exec2", GPU, unveiled=("/dev/shm",)), CONFINED | NODES, "cannot open its GPU"),
        (task("exec2", GPU, unveiled=("/dev",)), {}, "sees every card"),
        (task("exec2", GPU, unveiled=("/dev/nvidiactl",)), CONFINED, "cannot open its GPU"),
        (task("exec2"), {}, ""),
        (task("podman", devices=("nomad-gpu.local/gpu=GPU-1",)), {}, OTHERS),
        (task("raw_exec", env={CUDA: "1"}), {}, OTHERS),
        (task("raw_exec", env={CUDA: ""}), {}, ""),
        (task("raw_exec", command="docker run --gpus all cuda"), {}, OTHERS),
        (task("raw_exec", GPU, command=f"docker run -e {NVIDIA}=all cuda"), CONFINED, OTHERS),
        (task("raw_exec", command="python train.py --gpus 2"), {}, ""),
        (task("exec", env={NVIDIA: "all"}), {}, "gives it no GPU"),
        (task("docker", GPU), {}, ""),
        (task("docker", GPU, runtime="nvidia"), {}, ""),
        (task("docker", GPU, runtime="nvidia"), BY_NODES, OTHERS),
        (task("docker", GPU, runtime="nvidia"), NODES, ""),
        (task("docker", GPU, runtime="runc"), NODES, "fails to start"),
        (task("docker", GPU, runtime="runc"), BY_NODES, ""),
        (task("docker", GPU, runtime="runc"), {}, "fails to start"),
        (task("docker", GPU, {NVIDIA: "none"}), {}, "the plugin overrides that"),
        (task("docker", GPU, {NVIDIA: "all"}), BY_NODES, "own value stands"),
        (task("docker", GPU, template=f"{NVIDIA}=all"), {}, OTHERS),
        (task("docker", GPU, template=f"# {NVIDIA}=all"), {}, ""),
        (task("docker", GPU, template=NVIDIA + '={{ env "NOMAD_GPU_UUIDS" }}'), {}, ""),
        (task("docker", GPU, {CUDA: "0"}), {}, ""),
        (task("docker", GPU, {CUDA: "1"}), {}, "numbered from 0"),
        (task("docker", GPU, {CUDA: "-1"}), {}, "hides the GPUs"),
        (task("docker", GPU, {CUDA: "0"}), CONFINED, ""),
        (task("docker", GPU * 2), {}, ""),
        (task("exec", GPU), {}, "cannot open its GPU on node. Install this release"),
        (task("exec", GPU), NODES, ""),
        (task("raw_exec", GPU), {}, "sees every card on node. Install this release"),
        (task("raw_exec", GPU), CONFINED, ""),
        (task("raw_exec", GPU, {CUDA: "0"}), {}, OTHERS),
        (task("raw_exec", GPU, {CUDA: "0"}), CONFINED, "the plugin overrides that"),
        (task("raw_exec", GPU, command=f"{CUDA}=0 train"), CONFINED, OTHERS),
        (task("raw_exec", GPU, command=f"{CUDA}=$NOMAD_GPU_UUIDS train"), {}, ""),
        (task("raw_exec", GPU, command=f"echo {CUDA}=${CUDA}"), CONFINED, ""),
        (task("raw_exec", GPU, command='docker run --gpus "$NOMAD_GPU_DOCKER_DEVICE"'), {}, ""),
        (task("raw_exec", GPU, command="python train.py --gpus 1"), {}, "sees every card"),
    ],
)
def test_a_task(written, attributes, said):
    assert_says(pitfalls(written, [whole(L4, 23034, **attributes)]), said)


def test_what_the_devices_that_it_may_get_would_do_to_it():
    def warnings(request, pools, **more):
        return pitfalls(replace(task("docker", (request,)), **more), pools)

    halves, shared = [mig("3g.20gb", 19968, 2)], ask(name="nvidia/gpu-shared")
    assert_says(warnings(ask(count=2), halves), "even of one card")
    assert_says(warnings(ask(rule("mig", "=", "true"), count=2), halves), "")
    under_mps = replicas(L4, 22528, cards=2, mps=True)
    assert_says(warnings(shared, under_mps), "")
    assert_says(warnings(replace(shared, count=2), under_mps), "only one device")
    assert_says(warnings(shared, under_mps, mounts_volumes=True), "cannot have a volume_mount")
    two_blocks = list(warnings(shared, under_mps, requests=(shared, shared)))
    assert_says(dict.fromkeys(two_blocks), "all its blocks must be of one device")
    small = units(L4, 80, unit_mib=256, mps=True)
    assert_says(warnings(ask(name="nvidia/gpu-memory"), small), "256 MiB is too little")


FLEET = [whole(A100, 40960, cards=2), whole("Tesla T4", 15360), *replicas(L4, 22528, cards=2)]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        (rule("model", "!=", "Tesla T4"), ""),
        (rule("model", "!=", "NVIDIA H200"), ""),
        (rule("mig_profile", "!=", "1g.5gb"), ""),
        (rule("memory", "!=", "8 GiB"), ""),
        (rule("model", "!=", "T4"), 'Use ${device.attr.model} != "Tesla T4"'),
        (Constraint("${device.model}", "!=", "A100"), f'Use ${{device.attr.model}} != "{A100}"'),
        (rule("modle", "!=", "Tesla T4"), 'Use ${device.attr.model} != "Tesla T4"'),
        (rule("tensor_cores", "is_not_set", ""), "No group has that attribute"),
        (Constraint("${meta.rack}", "!=", "7"), "Move it out of the device block"),
        (Constraint("model", "!=", "Tesla T4"), "two plain texts"),
        (Constraint("${device.ids}", "!=", "T4-00000"), '${device.ids} != "GPU-T4-00000"'),
    ],
    ids=str,
)
def test_a_constraint_that_rules_out_nothing(written, said):
    assert_says(no_effect.in_request(ask(written), FLEET), said)


def test_ruling_out_a_uuid_does_not_rule_out_its_shares():
    request = ask(Constraint("${device.ids}", "!=", "GPU-L4-00000"), name="nvidia/gpu-shared")
    ids = (f'${{device.ids}} != "GPU-L4-00000::{number}-of-2"' for number in (1, 2))
    assert_says(no_effect.in_request(request, FLEET), " and ".join(ids))


@pytest.mark.parametrize(
    ("written", "weight", "said"),
    [
        (rule("model", "=", A100), 50, ""),
        (rule("model", "=", "NVIDIA H200"), -50, ""),
        (rule("model", "=", "NVIDIA H200"), 50, "no device that the block can get meets it"),
        (rule("model", "=", "T4"), -50, 'Use ${device.attr.model} = "Tesla T4"'),
        (rule("model", "=", "L4"), 50, f'{L4} is offered as "gpu-shared"'),
        (rule("memory", ">=", "32"), 50, 'Use ${device.attr.memory} >= "32 GiB"'),
        (Constraint("${node.class}", "=", "big"), 50, "Move it out of the device block"),
        (Constraint("${device.ids}", "set_contains", "GPU-40GB-00001"), 50, "picks ids at random"),
    ],
    ids=str,
)
def test_an_affinity_that_prefers_nothing(written, weight, said):
    request = replace(ask(), affinities=(Affinity(written, weight),))
    assert_says(no_effect.in_request(request, FLEET), said)


def test_what_stands_outside_the_device_block():
    def warnings(*constraints, prefers=None):
        affinities = (Affinity(prefers),) if prefers else ()
        group = TaskGroup("g", 1, (task("docker", GPU),), constraints, affinities)
        return no_effect.in_group(group, [Node("node", (), attributes={"meta.rack": "7"})])

    assert_says(warnings(rule("model", "!=", L4)), "Move it into the device block")
    assert_says(warnings(prefers=rule("model", "=", L4)), "Move it into the device block")
    assert_says(warnings(prefers=Constraint("${meta.rack}", "=", "8")), "no usable GPU node")
    assert_says(warnings(prefers=Constraint("${meta.rack}", "=", "7")), "")


@pytest.mark.parametrize("written", [A100, "A100"])
def test_a_model_whose_cards_are_all_partitioned_is_not_suggested_back(written):
    pools = [whole(L4, 22528), mig("3g.20gb", 20096, 2)]
    prefers = replace(ask(), affinities=(Affinity(Constraint("${device.model}", "=", written)),))
    assert_says(no_effect.in_request(prefers, pools), f'Use ${{device.attr.model}} = "{A100}"')
    avoids = ask(Constraint("${device.model}", "!=", written))
    assert_says(no_effect.in_request(avoids, pools), f'Use ${{device.attr.model}} != "{A100}"')


def test_a_name_that_misses_a_regrouped_node_is_replaced_by_what_means_the_same():
    plain = mig("3g.20gb", 19968, 2)
    regrouped = replace(plain, node="other", name=f"{plain.name} numa 1")
    named = task("docker", (ask(name=plain.full_name),))
    assert_says(pitfalls(named, [plain, regrouped]), 'mig_profile} = "3g.20gb"')


def test_the_old_name_of_a_regrouped_replica_is_recognised():
    first, _ = replicas(L4, 22000)
    regrouped = replace(first, name=f"{L4} numa 0 replica 1 of 2")
    finding = respelled(ask(name=first.full_name), [regrouped])
    assert 'group_by = "numa"' in finding.problem
    assert finding.request == ask(rule("model", "=", L4), name="nvidia/gpu-shared")
