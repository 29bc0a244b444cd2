"""The history keeps stops and faults, however much on-demand GPUs add to it."""

import msgspec
import pytest

from nomad_gpu.nomad.variables import TooLargeError
from nomad_gpu.state import history
from nomad_gpu.state.history import Entry
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.remote.history import publish
from nomad_gpu.workflows.reports.history import history_row, rows_for_table

ROUTINE = ("on-demand", "keep-room", "turned-away", "on-demand-dropped", "mps-start", "mps-stop")
ROUTINE += ("on-demand-failed", "retry")


def test_routine_entries_push_out_only_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "LARGEST_FILE", 2000)
    log = Store(tmp_path).history
    log.add(Entry(0, "stop", "web", "drained", {"allocation": "a1"}))
    for second in range(1, 600):
        stamp = log.stamp()
        log.add(Entry(second, "fault" if second == 595 else ROUTINE[second % 8], "GPU 0", "why"))
        assert log.stamp() != stamp
    times = [entry.time for entry in log.entries()]
    assert times == [0, *range(601 - len(times), 600)]
    assert log.has_stop_of("a1")
    assert sum(each.stat().st_size for each in tmp_path.glob("history*.jsonl")) < 5000


class SmallVariables:
    """Variables that hold a report of at most so many entries."""

    def __init__(self, most):
        self.most, self.written = most, None

    def write(self, path, report):
        if len(report.entries) > self.most:
            raise TooLargeError("too large")
        self.written = msgspec.to_builtins(report)


@pytest.mark.parametrize(("most", "routine"), [(1000, 300), (100, 74), (2, 0)])
def test_other_machines_see_old_stops_beside_the_newest_routine_entries(most, routine):
    entries = [Entry(0, "stop", "web", ""), Entry(1, "fault", "GPU 0", "")]
    entries += [Entry(second, "on-demand", "GPU 1", "") for second in range(2, 5000)]
    variables = SmallVariables(most)
    publish(variables, "history/node", entries)
    times = [each["time"] for each in variables.written["entries"]]
    assert times == [0, 1, *range(5000 - routine, 5000)]
    assert not variables.written["is_whole"]


@pytest.mark.parametrize(
    ("kinds", "last", "shown", "skipped"),
    [
        ("SS" + "r" * 30, None, [0, 1, *range(12, 32)], 10),
        ("SS" + "r" * 30, 5, [0, 1, 29, 30, 31], 27),
        ("SSSrrrr", 4, [1, 2, 5, 6], 2),
        ("SSSrrrr", 1, [6], 0),
        ("rrrrSSS", 2, [5, 6], 0),
        ("SrSr", 100, [0, 1, 2, 3], 0),
        ("", None, [], 0),
    ],
)
def test_routine_entries_leave_room_in_the_table(kinds, last, shown, skipped):
    actions = ["stop" if kind == "S" else "on-demand" for kind in kinds]
    rows = [history_row(Entry(second, action, "", "")) for second, action in enumerate(actions)]
    assert rows_for_table(rows, last) == ([rows[at] for at in shown], skipped)
