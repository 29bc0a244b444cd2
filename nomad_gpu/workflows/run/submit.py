"""Turns a wish into a job file, and submits that."""

import getpass
import os
import re
import secrets
import socket
import string
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.run.choice import choose, choose_again
from nomad_gpu.cluster.run.job_file import job_file
from nomad_gpu.cluster.run.wish import Choice, Wish
from nomad_gpu.errors import RefusedError
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.acl import USER_POLICY_FIX, acls_are_on
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.job_spec import Spec
from nomad_gpu.nomad.namespaces import number_of
from nomad_gpu.nomad.own_job import OwnJob
from nomad_gpu.waiting import SHORT_OUTAGE, in_a_thread
from nomad_gpu.workflows.cluster.snapshot import ClusterSnapshot, read_cluster
from nomad_gpu.workflows.cluster.teams import visible_teams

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
        """An interruption waits for Nomad's answer, or the job's stop could overtake the job."""
        sending = in_a_thread(partial(self.job.submit, self.spec, self.source))
        try:
            sending.result()
        finally:
            wait([sending], SHORT_OUTAGE)

    def better(self, nodes: Sequence[Node], may_make: bool) -> "Prepared | None":
        """The same job with another request, if that would now serve it better."""
        choice = choose_again(self.wish, self.choice, nodes, may_make)
        return _written(self.job, self.wish, choice, []) if choice else None


def prepare(http: NomadHttp, wish: Wish) -> Prepared:
    """Raises RefusedError if the cluster could never run it."""
    letters = string.ascii_lowercase + string.digits
    unique = "".join(secrets.choice(letters) for _ in range(_UNIQUE_LENGTH))
    if wish.nodes:
        wish = replace(wish, own_label=f"run-{unique}")
    snapshot, team = read_nodes(http, wish), visible_teams(http).get(wish.namespace)
    wish = replace(wish, has_gpu_limit=team is not None and team.limit is not None)
    if team is not None and acls_are_on(http):  # any token that may read nodes sees a label
        wish = replace(wish, team_label=f"team-{number_of(http, wish.namespace)}")
    try:
        choice = choose(wish, snapshot.nodes)
    except RefusedError as error:
        if not snapshot.lacks_reports:
            raise
        cause = f"{error.cause}, as far as the token may see"
        raise RefusedError(cause, fix=USER_POLICY_FIX) from None
    job_id = wish.job_id(_user(), unique)
    return _written(OwnJob(http, wish.namespace, job_id), wish, choice, snapshot.warnings)


def read_nodes(http: NomadHttp, wish: Wish) -> ClusterSnapshot:
    """The GPU nodes, with the reports of those that the wish may run on."""
    any_gpu = DeviceRequest("nvidia/")
    asks = [Choice(each, wish.node_pool or "all", any_gpu).ask(wish) for each in wish.drivers]
    return read_cluster(http, asks)


def _written(job: OwnJob, wish: Wish, choice: Choice, warnings: list[str]) -> Prepared:
    run_by = re.sub(r"[^\w.@-]", "-", f"{_user()}@{socket.gethostname()}")
    source = job_file(wish, choice, job.id, run_by)
    try:
        spec = jobs.parse(job.http, source, "", wish.namespace)
    except RefusedError:  # the `disconnect` block came with Nomad 1.8
        source = job_file(wish, choice, job.id, run_by, is_for_1_7=True)
        spec = jobs.parse(job.http, source, "", wish.namespace)
    return Prepared(job, wish, choice, source, spec, warnings)


def _user() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # as in a container whose user has no name
        return f"uid{os.getuid()}"
