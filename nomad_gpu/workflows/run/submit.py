"""Turns a wish into a job file, and submits that."""

import getpass
import os
import re
import secrets
import socket
import string
from typing import NamedTuple

from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.run.choice import choose
from nomad_gpu.cluster.run.job_file import job_file
from nomad_gpu.cluster.run.wish import Choice, Wish
from nomad_gpu.errors import RefusedError
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.acl import USER_POLICY_FIX
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.job_spec import Spec
from nomad_gpu.nomad.own_job import OwnJob
from nomad_gpu.workflows.cluster.snapshot import read_cluster

_UNIQUE_LENGTH = 8  # so that no two jobs of a large sweep get one id


class Prepared(NamedTuple):
    """A job that has yet to be submitted."""

    job: OwnJob
    wish: Wish
    choice: Choice
    source: str  # its HCL
    spec: Spec  # what Nomad reads that as
    warnings: list[str]

    def submit(self) -> None:
        self.job.submit(self.spec, self.source)


def prepare(http: NomadHttp, wish: Wish) -> Prepared:
    """Raises RefusedError if the cluster could never run it."""
    any_gpu = DeviceRequest("nvidia/")
    asks = [Choice(each, wish.node_pool or "all", any_gpu).ask(wish) for each in wish.drivers]
    snapshot = read_cluster(http, asks)
    try:
        choice = choose(wish, snapshot.nodes)
    except RefusedError as error:
        if not snapshot.lacks_reports:
            raise
        cause = f"{error.cause}, as far as the token may see"
        raise RefusedError(cause, fix=USER_POLICY_FIX) from None
    user = _user()
    letters = string.ascii_lowercase + string.digits
    job_id = wish.job_id(user, "".join(secrets.choice(letters) for _ in range(_UNIQUE_LENGTH)))
    run_by = re.sub(r"[^\w.@-]", "-", f"{user}@{socket.gethostname()}")
    source = job_file(wish, choice, job_id, run_by)
    try:
        spec = jobs.parse(http, source, "", wish.namespace)
    except RefusedError:  # the `disconnect` block came with Nomad 1.8
        source = job_file(wish, choice, job_id, run_by, is_for_1_7=True)
        spec = jobs.parse(http, source, "", wish.namespace)
    job = OwnJob(http, wish.namespace, job_id)
    return Prepared(job, wish, choice, source, spec, snapshot.warnings)


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # as in a container whose user has no name
        return f"uid{os.getuid()}"
