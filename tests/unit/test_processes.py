"""Reading /proc, where a process's name, arguments and variables may be any bytes."""

import os
import shutil
import subprocess

from support.processes import children, is_running, processes_with

from nomad_gpu.processes import allocation_of, describe_process, process_identity

ALLOCATION = "0f0e0d0c-0b0a-0908-0706-050403020100"


def test_a_process_with_a_name_that_is_not_utf8_is_read_like_any_other(tmp_path):
    program = tmp_path / "caf\udce9"
    program.symlink_to(shutil.which("sh"))
    variables = {"NOMAD_ALLOC_ID": ALLOCATION, "OTHER": "\udcff"}
    command = [program, "-c", "echo started; read line", "\udcff"]
    with subprocess.Popen(
        command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        assert allocation_of(process.pid) == ALLOCATION
        assert describe_process(process.pid) == f"caf\ufffd (pid {process.pid})"
        assert process_identity(process.pid)
        assert is_running(process.pid)
        assert children(os.getpid(), "echo started") == [process.pid]
        assert processes_with(str(tmp_path), ALLOCATION) == [process.pid]
