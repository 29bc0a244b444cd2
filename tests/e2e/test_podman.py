"""What a task is given under the real podman driver."""

import re
import signal

from support.cluster import device, granted, job
from support.on_demand import instance
from support.podman import IMAGE, install_toolkit, needs_podman, podman_on

from nomad_gpu.sim.nomad.agent import wait_until

pytestmark = needs_podman

LOOK = "ls /dev /dev/nvidia-caps /driver >/alloc/seen; echo DONE >>/alloc/seen; exec sleep 3600"
CONTROL = {"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}


def podman_job(name, wants):
    config = {"image": IMAGE, "network_mode": "none", "devices": ["${NOMAD_GPU_CDI_DEVICE}"]}
    spec = job(name, wants, 1, "podman", LOOK, config)
    task = spec["TaskGroups"][0]["Tasks"][0]
    task["KillTimeout"] = 1  # as process 1, sleep ignores SIGTERM
    task["RestartPolicy"] = {"Attempts": 10, "Delay": 10**9, "Interval": 600 * 10**9}
    return spec


def take_sighting(node, allocation):
    """The driver's nodes and libraries that the task saw when it last started."""
    path = node.folder / "data/alloc" / allocation["ID"] / "alloc/seen"
    wait_until("the task to look", lambda: path.exists() and "DONE" in path.read_text())
    names = set(re.findall(r"^(?:nvidia|libcuda)[\w.-]*$", path.read_text(), re.MULTILINE))
    path.unlink()
    return names - {"nvidia-caps"}


def own_nodes(node, allocation):
    names = set(CONTROL)
    for card in node.gpus.read().cards:
        if card.uuid in granted(allocation):
            names.add(f"nvidia{card.minor}")
        for slot in card.slots():
            if card.mig_uuid(*slot) in granted(allocation):
                first = 3 + 135 * card.minor + 9 * slot[0]
                names |= {f"nvidia{card.minor}", f"nvidia-cap{first}", f"nvidia-cap{first + 1}"}
    return names


def test_a_task_gets_exactly_its_own_devices_at_every_start(cluster, open_folder):
    config = {"cdi": True, "mig_device_type": "gpu-mig", "mig_on_demand": [{"match": ["*H100*"]}]}
    node = cluster.node("l4", "l4", "l4", "h200", "h100", start=False, **config)
    install_toolkit(node.gpus)
    l4 = "nvidia/gpu/NVIDIA L4"
    wants = {"one": device(name=l4), "two": device(name=l4, count=2)}
    wants |= {"fixed": instance("3g.71gb"), "new": instance("1g.10gb")}

    def check(allocations, library):
        for each in allocations:
            assert take_sighting(node, each) == own_nodes(node, each) | {library}

    with podman_on(node, open_folder) as podman:
        cluster.start_client(node)
        cluster.command(node, "mig", "apply", "--gpu", "3", "--layout", "3g.71gb,3g.71gb", "--yes")
        allocations = [cluster.run(podman_job(*each))[0] for each in wants.items()]
        check(allocations, "libcuda.so.580.95.05")

        cluster.restart(node, **config)
        for each in allocations:
            cluster.cli("alloc", "restart", each["ID"])
        check(allocations, "libcuda.so.580.95.05")

        # The machine comes back with a new driver, and its GPUs have other minor numbers.
        node.stop(signal.SIGKILL)
        podman.remove_containers()
        wait_until("the driver to be free", lambda: not node.gpus.is_open("driver"))
        node.gpus.reboot()
        for index in range(5):
            node.gpus.change(index, minor=(index + 1) % 5)
        install_toolkit(node.gpus, "590.48.01")
        cluster.start_client(node)
        lasting = allocations[:-1]  # an on-demand card starts whole
        check(lasting, "libcuda.so.590.48.01")
        wait_until("the same allocations to run", lambda: all(map(cluster.untouched, lasting)))
