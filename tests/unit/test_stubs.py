import os
import subprocess
import sys

import pytest
from support.processes import REPOSITORY


def test_committed_stubs_match_the_proto_files(tmp_path):
    pytest.importorskip("grpc_tools")
    env = {**os.environ, "PYTHON": sys.executable}
    subprocess.run([REPOSITORY / "scripts/generate-stubs", tmp_path], env=env, check=True)

    def stubs(root):
        return {
            file.name: file.read_text() for file in root.glob("nomad_gpu/plugin/wire/*_pb2.py*")
        }

    assert stubs(REPOSITORY) == stubs(tmp_path) != {}, "run scripts/generate-stubs"
