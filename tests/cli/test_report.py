import json

import pytest
from support.processes import REPOSITORY, nomad_gpu
from support.reports import assert_replays

from nomad_gpu.sim.nvml.codes import Code
from nomad_gpu.workflows.doctor.report import make_report

pytestmark = pytest.mark.usefixtures("config_file")


def silent_in(scan):
    return [failure.index for failure in scan.failures if failure.is_silence]


def test_a_report_is_anonymous_and_replays(simulate, launch, sleeper, tmp_path, monkeypatch):
    layout = {0: "1c.3g.20gb", 4: "1g.5gb+me"}
    gpus = simulate("a100", "gb10", "t4", "l4", mig={0: layout})
    gpus.start_process(0, sleeper.pid, 700, slot=3)
    gpus.change(3, errors={"*": Code.GPU_IS_LOST})
    with gpus.edit() as machine:
        machine.missing_symbols = ["nvmlDeviceGetTemperatureV"]
    before = json.loads(nomad_gpu("devices", "--json", status=1).stdout)["gpus"]
    profiles = nomad_gpu("mig", "profiles", "--gpu", "0").stdout
    nomad_gpu("doctor", "--report", file := tmp_path / "report.json", status=1)
    secrets = [*gpus.mig_uuids(0), *map(gpus.uuid, range(4)), f'"pid":{sleeper.pid}', str(tmp_path)]
    assert [each for each in secrets if each.removeprefix("GPU-") in file.read_text()] == []

    answers = json.loads(file.read_text())["recording"]["answers"]
    assert {a["arguments"][2] for a in answers if a["symbol"] == "nvmlDeviceRegisterEvents"} == {1}

    replayed, scan = assert_replays(file, tmp_path / "replayed", monkeypatch)
    assert silent_in(scan) == [3]
    after = json.loads(nomad_gpu("devices", "--json", status=1).stdout)["gpus"]
    readings = [
        [d["readings"] for gpu in side[:3] for d in gpu["devices"]] for side in (before, after)
    ]
    assert readings[0] == readings[1]
    assert nomad_gpu("mig", "profiles", "--gpu", "0").stdout == profiles
    assert len(launch(replayed).healthy()) == 6


def test_a_hung_gpu_hides_no_other_s_answers(simulate, tmp_path, monkeypatch):
    simulate("l4", "l4").change(0, hung=True)
    (file := tmp_path / "report.json").write_bytes(make_report())
    scan = assert_replays(file, tmp_path / "again", monkeypatch)[1]
    assert (silent_in(scan), len(scan.gpus)) == ([0], 1)


def test_a_driver_that_does_not_start_replays_too(simulate, tmp_path, monkeypatch):
    with simulate("l4").edit() as machine:
        machine.start_error = Code.LIB_RM_VERSION_MISMATCH
    nomad_gpu("doctor", "--report", file := tmp_path / "report.json", status=1)
    assert (
        "differ in version" in assert_replays(file, tmp_path / "again", monkeypatch)[1].outage.cause
    )


def test_another_file_is_not_overwritten(simulate, tmp_path):
    simulate("l4")
    (file := tmp_path / "client.hcl").write_text("mine")
    assert "some other file" in nomad_gpu("doctor", "--report", file, status=1).stderr
    assert file.read_text() == "mine"


@pytest.mark.parametrize(
    "file", sorted(REPOSITORY.glob("tests/reports/*.json")), ids=lambda file: file.stem
)
def test_kept_reports_read_as_they_did(file, tmp_path, monkeypatch):
    assert_replays(file, tmp_path / "replayed", monkeypatch)
