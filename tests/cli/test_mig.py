"""mig plan, apply, profiles and export, with Nomad stopped."""

import json
import subprocess
import sys

import pytest
from support.cluster import HALVES
from support.gpus import R535, set_machine
from support.processes import nomad_gpu

from nomad_gpu.nvidia.scan import scan_once
from nomad_gpu.nvidia.session import Session
from nomad_gpu.sim.catalog import MODELS
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code

pytestmark = pytest.mark.usefixtures("config_file")


def apply(layout, gpu="0", status=0):
    return nomad_gpu("mig", "apply", "--gpu", gpu, "--layout", layout, "--force", status=status)


def layout_of(gpus, index=0):
    card = gpus.read().cards[index]
    assert card.mig == card.mig_pending
    assert all(instance.compute for instance in card.instances)
    return sorted(instance.profile for instance in card.instances) if card.mig else None


def compute_sms(gpus):
    (instance,) = gpus.read().cards[0].instances
    return sorted(compute.profile.sms for compute in instance.compute.values())


def unavailable():
    gpus = json.loads(nomad_gpu("devices", "--json").stdout)["gpus"]
    return [each["unavailable"] for gpu in gpus for each in gpu["devices"] if each["unavailable"]]


@pytest.mark.parametrize("driver", [R535, "580.95.05"])
def test_profiles_are_right_even_with_mig_off(simulate, driver):
    kinds = [kind for kind, model in MODELS.items() if model.profiles]
    if driver == R535:
        kinds.remove("rtxpro6000")  # which needs R575
    set_machine(simulate(*kinds, "l4"), driver_version=driver)
    listed = json.loads(nomad_gpu("mig", "profiles", "--json").stdout)["gpus"]
    for kind, gpu in zip(kinds, listed, strict=True):
        model = MODELS[kind]
        assert {p["name"]: p["max"] for p in gpu["profiles"]} == {
            p.name: p.most for p in model.profiles
        }
        for row in gpu["profiles"]:
            true_mib = model.profile(row["name"]).memory_mib
            assert row["memory_is_estimate"] == (driver == R535)
            assert true_mib * (0.9 if driver == R535 else 1) <= row["memory_mib"] <= true_mib
    assert ("at least" in nomad_gpu("mig", "profiles").stdout) == (driver == R535)
    assert [gpu.slices for gpu in scan_once().gpus] == [*(MODELS[k].slots for k in kinds), None]


@pytest.mark.parametrize(
    ("model", "layout", "too_much"),
    [("h100", "3g.40gb,1g.20gb,1g.10gb+me", "4g.40gb:2"), ("a30", "2g.12gb,1g.6gb:2", "1g.6gb:5")],
)
def test_r535_partitions_a_whole_gpu(simulate, model, layout, too_much):
    gpus = simulate(model)
    set_machine(gpus, driver_version=R535)
    assert "What would fit" in apply(too_much, status=1).stderr
    assert "It has 1g." in apply("3g.20gb", status=1).stderr
    assert gpus.read().writes == 0
    apply(layout)
    assert layout_of(gpus) == expanded(layout)


def test_a_driver_that_tells_nothing_of_its_profiles_is_named(simulate):
    gpus = simulate("h100", "h100", mig={0: {0: "7g.80gb"}})
    for index in (0, 1):
        errors = {"nvmlDeviceGetGpuInstancePossiblePlacements_v2": Code.NOT_SUPPORTED}
        gpus.change(index, errors=errors)
    set_machine(gpus, driver_version=R535)
    assert "nvidia-smi -i 1 -mig 1" in apply("7g.80gb", gpu="1", status=1).stderr
    assert "cannot list the MIG profiles of GPU 0" in apply("3g.40gb", status=1).stderr
    assert gpus.read().writes == 0


def test_profiles_says_what_fits_beside_the_present_instances(simulate):
    simulate("a100", mig={0: {0: "3g.20gb"}})
    rows = [line.split() for line in nomad_gpu("mig", "profiles").stdout.splitlines()]
    assert ["1g.5gb", "4864", "0", "3", "7"] in rows
    assert ["3g.20gb", "19968", "1", "1", "2"] in rows


def test_plan_draws_and_touches_nothing(simulate):
    gpus = simulate("a100", mig={0: {0: "3g.20gb"}})
    output = nomad_gpu("mig", "plan", "--gpu", "0", "--layout", "3g.20gb,1g.5gb:3").stdout
    assert "before  [           3g.20gb            ]................................" in output
    assert "after   [           3g.20gb            ][1g.5gb][1g.5gb][1g.5gb]........" in output
    assert gpus.read().writes == 0


def test_several_gpus_on_and_off_and_a_no_op(simulate):
    gpus = simulate("a100", "l4", "a100")
    apply("1g.5gb:3, 3G.20GB", gpu="all")
    assert layout_of(gpus, 0) == layout_of(gpus, 2) == ["1g.5gb"] * 3 + ["3g.20gb"]
    writes = gpus.read().writes
    assert "nothing to do" in apply("3g.20gb,1g.5gb:3", gpu="0,2").stdout
    assert gpus.read().writes == writes

    apply("off", gpu=gpus.uuid(2))
    assert (len(layout_of(gpus, 0)), layout_of(gpus, 2)) == (4, None)
    entries = json.loads(nomad_gpu("history", "--json").stdout)
    assert entries[-1]["reason"].endswith("to off")


def test_compute_instances_change_around_a_busy_one(simulate, sleeper):
    gpus = simulate("a100", mig={0: {4: "1c.3g.20gb"}})
    busy = gpus.mig_uuids(0)[2]
    gpus.start_process(0, sleeper.pid, 100, slot=2)
    apply("1c.3g.20gb,2c.3g.20gb")
    assert busy in gpus.mig_uuids(0)
    assert compute_sms(gpus) == [14, 28]


@pytest.mark.parametrize(
    ("layout", "sms"),
    [
        ("1c.3g.40gb:3", [16, 16, 16]),
        ("1g.20gb", [26]),
        ("3c.7g.80gb,2c.7g.80gb:2", [32, 32, 60]),  # only with the 3c in the last slots
    ],
)
def test_compute_instances_of_an_h100(simulate, layout, sms):
    gpus = simulate("h100")
    apply(layout)
    assert compute_sms(gpus) == sms


def test_a_kept_compute_instance_that_takes_two_slots_is_allowed_for(simulate, sleeper):
    gpus = simulate("h100", mig={0: {}})
    with gpus.edit() as machine:
        card = machine.cards[0]
        card.add_compute(card.add_instance(card.model.profile("4g.40gb"), 0), profile_id=7)
    gpus.start_process(0, sleeper.pid, 100, slot=0)
    writes = gpus.read().writes
    assert "in use by sleep" in apply("1c.4g.40gb:4", status=1).stderr
    assert gpus.read().writes == writes
    apply("1c.4g.40gb:3")
    assert compute_sms(gpus) == [16, 16, 26]


def test_a_driver_that_cannot_place_compute_instances_still_makes_them(simulate):
    gpus = simulate("a100")
    set_machine(gpus, driver_version="470.256.02")
    apply("3c.7g.40gb,2c.7g.40gb:2")
    assert compute_sms(gpus) == [28, 28, 42]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--gpu all --layout 3g.20gb --force", 1, "GPU 1 (NVIDIA H100 80GB HBM3) has no profile"),
        ("--gpu 0 --layout 4g.20gb:2 --force", 1, "What would fit: 4g.20gb:1"),
        ("--gpu 0 --layout 3c.4g.20gb --force", 1, "can hold 1c.4g.20gb, 2c.4g.20gb, 4g.20gb"),
        ("--gpu 1 --layout 3c.7g.80gb:2,1c.7g.80gb --force", 1, "Nothing more would fit"),
        ("--gpu 2 --layout 1g.5gb --force", 1, "does not support MIG"),
        ("--gpu 9 --layout off", 1, 'there is no GPU "9"'),
        ("--gpu 0 --layout 1g.5gb --yes", 1, "cannot tell which allocations use the GPU"),
        ("--gpu 0 --layout big", 2, "PROFILE[:COUNT]"),
        ("--layout off", 2, "give --gpu and --layout"),
        ("--gpu 0 --layout off --deadline 5", 2, "with a unit"),
    ],
)
def test_refused_before_anything_is_touched(simulate, arguments, status, message):
    gpus = simulate("a100", "h100", "l4")
    assert message in nomad_gpu("mig", "apply", *arguments.split(), status=status).stderr
    assert gpus.read().writes == 0


def test_a_driver_that_is_too_old_is_named(simulate):
    set_machine(simulate("a100"), driver_version="450.248.02")
    assert "needs driver R470 or newer, and this is 450.248.02" in apply("7g.40gb", status=1).stderr


def test_a_foreign_process_is_named(simulate, sleeper):
    gpus = simulate("a100", mig={0: HALVES})
    gpus.start_process(0, sleeper.pid, 100, slot=1)
    assert f"in use by sleep (pid {sleeper.pid})" in apply("off", status=1).stderr
    assert gpus.read().writes == 0


def test_a_program_that_only_holds_an_a100_is_named(simulate):
    gpus = simulate("a100")
    with Session() as monitoring_tool:
        monitoring_tool.read_gpu(0)
        error = apply("7g.40gb", status=1).stderr
    assert "is in use by python" in error
    assert "The old layout is back" in error
    assert layout_of(gpus) is None


def test_it_says_when_a_reset_is_needed_and_finishes_afterwards(simulate):
    gpus = simulate("a100")
    with gpus.edit() as machine:
        machine.cards[0].passthrough = True
    assert (
        "`nomad-gpu reset 0` (which runs nvidia-smi -r -i 0) or reboot"
        in apply("7g.40gb", status=1).stderr
    )
    assert "reboot" in unavailable()[0]
    gpus.reboot()
    apply("7g.40gb")
    assert (layout_of(gpus), unavailable()) == (["7g.40gb"], [])


# Six writes take the halves to this, and five take a whole GPU to the halves.
CHANGES = [(HALVES, "3g.20gb,2g.10gb:2", n) for n in range(1, 7)]
CHANGES += [(None, "3g.20gb:2", n) for n in (1, 2, 5)] + [(HALVES, "off", 5)]


def expanded(layout):
    parts = (part.partition(":") for part in layout.split(","))
    return None if layout == "off" else sorted(p for p, _, n in parts for _ in range(int(n or 1)))


@pytest.mark.parametrize(("before", "layout", "write"), CHANGES)
def test_a_failure_at_any_step_restores_the_old_layout(simulate, before, layout, write):
    gpus = simulate("a100", mig={0: before})
    old = layout_of(gpus), gpus.mig_uuids(0)
    with gpus.edit() as machine:
        machine.failing_writes = [write]
    assert "The old layout is back" in apply(layout, status=1).stderr
    assert (layout_of(gpus), gpus.mig_uuids(0)) == old


def test_a_failure_to_go_back_leaves_a_cordon(simulate):
    with simulate("a100", mig={0: HALVES}).edit() as machine:
        machine.failing_writes = list(range(3, 20))
    assert "the GPU is cordoned" in apply("3g.20gb,2g.10gb:2", status=1).stderr
    assert "cordoned: re-partition failed (creating 2g.10gb" in unavailable()[0]


@pytest.mark.parametrize(("before", "layout", "write"), CHANGES)
def test_killed_at_any_step_a_second_run_finishes(simulate, before, layout, write):
    gpus = simulate("a100", mig={0: before})
    with gpus.edit() as machine:
        machine.hanging_write = write
    command = ["mig", "apply", "--gpu", "0", "--layout", layout, "--force"]
    with subprocess.Popen([sys.executable, "-m", "nomad_gpu.cli", *command]) as first:
        wait_until("that step", lambda: gpus.read().writes == write)
        if write == 5:
            assert "another re-partition is running" in nomad_gpu(*command, status=1).stderr
            assert "being re-partitioned" in nomad_gpu("uncordon", "0", status=1).stderr
        first.kill()
    wait_until("its child to end", lambda: not gpus.is_open("driver"))
    assert "is unfinished" in nomad_gpu("devices").stderr

    nomad_gpu(*command)
    assert (layout_of(gpus), unavailable()) == (expanded(layout), [])


PARTED = """\
version: v1
mig-configs:
  all-disabled:
    - devices: all
      mig-enabled: false
  mixed:
    - devices: all
      mig-enabled: true
      mig-devices: {}
    - device-filter: ["0x20B010DE", 0x20B210DE]
      devices: all
      mig-enabled: true
      mig-devices:
        "1g.5gb": 2
        3g.20gb: 1
        2g.10gb: 0
    - devices: [3]
      mig-enabled: false
"""


def test_mig_parted_files_are_read_and_written(simulate, tmp_path):
    gpus = simulate("a100", "h100", "l4", "a100")
    file = tmp_path / "config.yaml"
    file.write_text(PARTED)
    nomad_gpu("mig", "apply", "--file", file, "--name", "mixed", "--force")
    expected = [["1g.5gb", "1g.5gb", "3g.20gb"], [], None, None]
    assert [layout_of(gpus, index) for index in range(4)] == expected

    exported = tmp_path / "exported.yaml"
    exported.write_text(nomad_gpu("mig", "export").stdout)
    nomad_gpu("mig", "apply", "--file", file, "--name", "all-disabled", "--force")
    assert layout_of(gpus) is None
    nomad_gpu("mig", "apply", "--file", exported, "--force")
    assert [layout_of(gpus, index) for index in range(4)] == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mixed:", "mix:", 'did you mean "mix"'),
        ("version: v1", "", "missing required field `version`"),
        ("mig-devices: {}", "mig-device: {}", "unknown field `mig-device`"),
        ("      mig-devices: {}\n", "", "needs mig-devices"),
        ("all-disabled:", "mixed:", 'line 6: "mixed" is there twice'),
        ("3g.20gb: 1", "3g.20gb: !!bool x", "remove the tag"),
        ("3g.20gb: 1", "3g: 1", "not a MIG profile"),
        ("3g.20gb: 1", "3g.20gb: -1", ">= 0"),
        ("  mixed:", "\tmixed:", "line 6: invalid YAML"),
        ('"0x20B010DE"', "A100", "not a PCI id"),
    ],
)
def test_a_bad_file_gets_one_message(simulate, tmp_path, old, new, message):
    simulate("a100")
    file = tmp_path / "config.yaml"
    file.write_text(PARTED.replace(old, new))
    assert message in nomad_gpu("mig", "plan", "--file", file, "--name", "mixed", status=1).stderr
