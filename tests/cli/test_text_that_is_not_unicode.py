"""Arguments and config can hold bytes that are no text. Each gets one message."""

import grpc
import msgspec
import pytest
from support.processes import nomad_gpu

pytestmark = pytest.mark.own_process  # so that the arguments arrive as bytes


@pytest.mark.parametrize(
    ("arguments", "before"),
    [
        (["cordon", "0", "--reason", "caf\udce9"], "--reason"),
        (["drain", "0", "--reason=caf\udce9"], "--reason"),
        (["cordon", "\udcff"], "cordon"),
        (["install", "--name", "\udcff"], "--name"),
        (["\udcff"], "nomad-gpu"),
    ],
)
def test_an_argument(simulate, config_file, history, arguments, before):
    simulate("l4")
    message = f'Error: the argument after "{before}" is not UTF-8 text; give it in UTF-8\n'
    assert nomad_gpu(*arguments, status=1).stderr == message
    assert history("cordon") == []


def test_a_file_s_name_may_have_any_bytes(tmp_path):
    path = tmp_path / "caf\udce9.hcl"
    path.write_text('plugin "nomad-gpu" { config {} }')
    assert "is valid" in nomad_gpu("--config", path, "config", "check").stdout
    path.write_text("")
    assert "the job file is empty" in nomad_gpu("explain", path, status=1).stderr


def test_half_a_surrogate_pair_in_a_json_config(config_file):
    config_file(state_dir="/var/\ud800")
    for command in (["config", "check"], ["devices"]):
        assert r"\ud800 is not valid Unicode" in nomad_gpu(*command, status=1).stderr


def test_bytes_in_the_config_that_nomad_sends(simulate, launch):
    packed = msgspec.msgpack.encode({"nomad": {"address": "http://ann:hunter2@hos?"}})
    with pytest.raises(grpc.RpcError) as refusal:
        launch(simulate("l4")).call("SetConfig", msgpack_config=packed.replace(b"?", b"\xff"))
    assert refusal.value.details().endswith("check that each string in it is UTF-8 text")
    assert "hunter2" not in refusal.value.details()
