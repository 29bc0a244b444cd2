"""On demand with driver R535, which tells a profile's memory only while MIG is on."""

from support.cluster import device, job, rule
from support.gpus import R535, set_machine
from support.on_demand import H100, ON_DEMAND, assert_no_harm, group_of, instance, layouts


def with_memory(operator, mib):
    return device(rule("memory", operator, f"{mib} MiB"), name="nvidia/gpu-mig")


def test_estimates_serve_until_one_card_has_told_its_exact_figures(cluster):
    node = cluster.node("h100", "h100", start=False, **ON_DEMAND)
    set_machine(node.gpus, driver_version=R535)
    cluster.start_client(node)
    cluster.submit(job("exact", with_memory("=", 9984)))  # no estimate is that
    cluster.run(job("large", instance("7g.80gb")))
    (exact,) = cluster.running("exact")
    assert group_of(exact) == [f"{H100} MIG 1g.10gb"]
    assert sorted(layouts(node)) == [["1g.10gb"], ["7g.80gb"]]
    assert_no_harm(cluster)
