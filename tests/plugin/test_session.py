"""One request about many GPUs, made of a child process."""

from nomad_gpu.errors import HungError
from nomad_gpu.nvidia.requests import Requests
from nomad_gpu.nvidia.session import Session


def test_a_hang_is_blamed_on_the_gpu_that_hangs(simulate):
    gpus = simulate("l4", "l4", "l4", "l4")
    with Session() as session:
        uuids = [session.read_gpu(position).uuid for position in range(4)]
        assert list(session.ask_each(Requests.sample, uuids)) == uuids

        gpus.change(2, hung=True)
        ((uuid, error),) = session.ask_each(Requests.sample, uuids).items()
    assert (uuid, type(error)) == (uuids[2], HungError)
