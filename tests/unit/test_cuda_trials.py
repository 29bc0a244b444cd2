"""When CUDA is tried again on a GPU that is not registered with its fabric."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import planning

from nomad_gpu import installation
from nomad_gpu.config import Config
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.daemon.scanner import Scanner
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.model import CUDA_NOT_READY, CUDA_STARTS, CUDA_UNTOLD, Scan, Vitals
from nomad_gpu.nvidia import cuda_trial
from nomad_gpu.nvidia.watcher import Watcher

GPU = replace(planning.gpu("GPU-0", 0), vitals=Vitals(fabric_pending=True))
SCAN = Scan((GPU,), kept_open=True)


@pytest.fixture
def cuda(monkeypatch):
    """What the next trial answers at once, and the time."""
    cuda = SimpleNamespace(answer=None, now=1.0)

    def trial(gpus):
        return SimpleNamespace(uuids={g.uuid for g in gpus}, answer=cuda.answer, cancel=lambda: 0)

    monkeypatch.setattr(cuda_trial, "_Trial", trial)
    monkeypatch.setattr(cuda_trial, "time", SimpleNamespace(monotonic=lambda: cuda.now))
    return cuda


def tried(trials, cuda, answer):
    """What is believed after a trial with this answer. The next one is then due."""
    cuda.answer = answer
    trials.added_to(SCAN)
    (gpu,) = trials.added_to(SCAN).gpus
    assert not trials.has_news
    cuda.now += 121
    return gpu.vitals.cuda_start


def test_only_a_start_of_cuda_ends_error_802(cuda):
    trials = cuda_trial.CudaTrials()
    for answer in (CUDA_NOT_READY, CUDA_UNTOLD, CUDA_NOT_READY):
        assert tried(trials, cuda, answer) == CUDA_NOT_READY
        assert trials.has_news
    assert tried(trials, cuda, CUDA_STARTS) == CUDA_STARTS
    assert not trials.has_news


def test_a_trial_that_cannot_start_asks_for_no_scan_until_the_next_is_due(cuda):
    trials = cuda_trial.CudaTrials()
    tried(trials, cuda, CUDA_NOT_READY)
    trials.added_to(replace(SCAN, kept_open=False))
    assert not trials.has_news


def test_after_an_upgrade_no_trial_costs_the_standing_session(cuda, monkeypatch):
    scanner = Scanner(Config(), Watcher(), WarningLog())
    scanner.schedule.confirmed()
    scanner._closing = scanner._to_close(Observed(), Intent())
    tried(scanner._cuda, cuda, CUDA_NOT_READY)
    assert scanner.is_due(Observed(), Intent(), 0)
    monkeypatch.setattr(installation, "LOADED", (0, 0))
    assert not scanner.is_due(Observed(), Intent(), 0)
