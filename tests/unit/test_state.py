from concurrent.futures import ThreadPoolExecutor

import pytest

from nomad_gpu.core.records import Cordon
from nomad_gpu.errors import StateError
from nomad_gpu.state import history
from nomad_gpu.state.store import Store


def add_cordon(folder, name):
    with Store(folder).edit_intent() as intent:
        intent.cordons[name] = Cordon("why", 1.0)


def test_concurrent_edits_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: add_cordon(tmp_path, str(number)), range(24)))
    assert len(Store(tmp_path).read_intent().cordons) == 24


@pytest.mark.parametrize("damage", [b"", b"{", b"\xff\x00", b'{"format": 1, "contents": []}'])
def test_damage_never_lifts_a_cordon(tmp_path, damage):
    add_cordon(tmp_path, "GPU-0")
    store = Store(tmp_path)
    (tmp_path / "state.json").write_bytes(damage)
    assert "GPU-0" in store.read_intent().cordons
    assert "damaged" in store.warnings[0]

    (tmp_path / "state.spare.json").write_bytes(damage)
    add_cordon(tmp_path, "GPU-1")
    assert "uncordon all" in store.read_intent().lost


def test_a_newer_format_is_never_overwritten(tmp_path):
    (tmp_path / "state.json").write_text('{"format": 99}')
    with pytest.raises(StateError, match="from a newer nomad-gpu"):
        add_cordon(tmp_path, "GPU-0")
    assert (tmp_path / "state.json").read_text() == '{"format": 99}'


def test_history_is_bounded_and_survives_a_torn_line(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "LARGEST_FILE", 2000)
    log = Store(tmp_path).history
    for number in range(200):
        log.record("stop", str(number), "why")
        with (tmp_path / "history.jsonl").open("ab") as file:
            file.write(b'\n{"time": 1')
    subjects = [int(entry.subject) for entry in log.entries()]
    assert subjects == list(range(subjects[0], 200))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 4500
