"""Reads whether Nomad's own preemption is on."""

import msgspec

from nomad_gpu.nomad.http import NomadHttp


class _Preemption(msgspec.Struct):
    """Which schedulers may evict."""

    ServiceSchedulerEnabled: bool = False
    BatchSchedulerEnabled: bool = False


class _SchedulerConfig(msgspec.Struct):
    """The settings of the region's schedulers."""

    PreemptionConfig: _Preemption


class _Answer(msgspec.Struct):
    """Nomad's answer about those."""

    SchedulerConfig: _SchedulerConfig


def preempting_job_types(http: NomadHttp) -> list[str]:
    """Those of `service` and `batch` for which Nomad evicts. The token needs operator:read."""
    answer = http.get("/v1/operator/scheduler/configuration", _Answer)
    on = answer.SchedulerConfig.PreemptionConfig
    types = {"service": on.ServiceSchedulerEnabled, "batch": on.BatchSchedulerEnabled}
    return [name for name, is_on in types.items() if is_on]
