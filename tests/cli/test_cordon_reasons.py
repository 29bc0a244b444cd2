"""A cordon's reason through later drains, and `uncordon --reason`."""

import json

import pytest
from support.processes import nomad_gpu

UPGRADE = ("--reason", "driver upgrade")


@pytest.fixture
def run(simulate, config_file):
    gpus = simulate("l4", "l4", "l4")

    def run(*arguments, env=None, **options):
        return nomad_gpu(*arguments, env=gpus.env | (env or {}), **options)

    return run


def cordons(run):
    listed = json.loads(run("devices", "--json").stdout)["gpus"]
    return [
        gpu["cordon"] and (gpu["cordon"]["reasons"], gpu["cordon"]["drained"]) for gpu in listed
    ]


def drain(run, *arguments):
    """With no Nomad to ask, a forced drain does its own part, and then says that it cannot tell."""
    assert "allocations may remain" in run("drain", *arguments, "--force", status=1).stderr


def test_the_runbook_leaves_earlier_cordons_as_they_were(run):
    run("cordon", "0", "--reason", "fan is failing")
    drain(run, "1", "--reason", "to be replaced")
    drain(run, "all", *UPGRADE)
    assert cordons(run)[0] == (["fan is failing", "driver upgrade"], True)
    assert cordons(run)[1] == (["to be replaced", "driver upgrade"], True)

    said = run("uncordon", "all", *UPGRADE).stdout
    assert cordons(run) == [(["fan is failing"], False), (["to be replaced"], True), None]
    assert said.splitlines() == [
        "GPU 0 stays cordoned (fan is failing). Lifted: driver upgrade",
        "GPU 1 stays cordoned (to be replaced). Lifted: driver upgrade",
        "Uncordoned GPU 2. Lifted: driver upgrade",
    ]
    said = run("uncordon", "all").stdout
    assert "GPU 0. Lifted: fan is failing" in said
    assert "GPU 1. Lifted: to be replaced" in said
    assert cordons(run) == [None] * 3


def test_lifting_the_earlier_reason_leaves_the_drain(run):
    run("cordon", "0", "--reason", "fan is failing")
    drain(run, "0", *UPGRADE)
    run("uncordon", "0", "--reason", " fan is failing ")
    assert cordons(run)[0] == (["driver upgrade"], True)


def test_a_gpu_stays_drained_until_each_drain_is_lifted(run):
    drain(run, "0", "--reason", "to be replaced")
    drain(run, "all", *UPGRADE)
    run("cordon", "1", "--reason", "fan is failing")
    for reason in ("to be replaced", "fan is failing"):
        run("uncordon", "all", "--reason", reason)
    assert cordons(run) == [(["driver upgrade"], True)] * 3


@pytest.mark.parametrize(("reason", "status"), [("", 2), ("  ", 2), ("driver", 0)])
def test_an_empty_or_partial_reason_lifts_nothing(run, reason, status):
    run("cordon", "0", *UPGRADE)
    run("uncordon", "all", "--reason", reason, status=status)
    assert cordons(run)[0] == (["driver upgrade"], False)


@pytest.mark.own_process
def test_a_reason_that_the_terminal_cannot_show_is_escaped(run):
    run("cordon", "0", "--reason", "Lüfter")
    assert "L\\xfcfter" in run("uncordon", "0", env={"PYTHONIOENCODING": "ascii"}).stdout
