"""Shows GPU-hours as a table or as CSV. What is not known is never shown as 0."""

import csv
import sys
from collections.abc import Iterator, Sequence

from rich.text import Text

from nomad_gpu.cli.views.output import prose, warn
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.cluster.usage.hours import Account, CapacityRow, UsageRow, WaitRow
from nomad_gpu.text import plural, printable, span

_MOST_GAPS = 10  # in sentences; JSON has them all
_FORMULA_STARTS = ("=", "+", "-", "@")


def table_lines(account: Account, by: str) -> Iterator[Text]:
    """Every table, or by model or by request just that one."""
    yield Text(_heading(account), "bold")
    if by in ("namespace", "job"):
        yield from _usage_lines(account.usage)
    if by != "request" and account.capacity:
        yield Text()
        yield from table([_capacity_row(each) for each in account.capacity])
    if by != "model":
        yield Text()
        yield from _wait_lines(account.waits)
    yield from prose(account.coverage, hang=0)
    yield from (line for each in _gap_sentences(account) for line in prose(each, "yellow"))


def _usage_lines(rows: Sequence[UsageRow]) -> Iterator[Text]:
    yield from table([_row(row, places=2 if rows[0].hours_held >= 1 else 4) for row in rows])
    if any(row.hours_unmeasured >= row.hours_held / 100 for row in rows):
        yield from prose("USED and USE leave out the UNMEASURED hours, whose use is not known.")
    if not rows:
        yield Text("No allocation is known to have held a GPU.")


def _capacity_row(row: CapacityRow) -> Row:
    cells = {"MODEL": row.model, "CAPACITY": _hours(row.hours_capacity)}
    full = min(row.hours_held / row.hours_capacity, 1)
    return Row(cells | {"HELD": _hours(row.hours_held), "FULL": f"{full:.0%}"})


def _wait_lines(rows: Sequence[WaitRow] | None) -> Iterator[Text]:
    if rows:
        yield from table(
            [Row({"REQUEST": r.request, "WAITED": _hours(r.hours_waited)}) for r in rows]
        )
    else:
        yield Text("The hours waited are not known." if rows is None else "No wait is known.")


def _hours(hours: float) -> str:
    return f"{hours:.{2 if hours >= 1 else 4}f}"


def _heading(account: Account) -> str:
    """The period that the data covers, and its length if more was asked for."""
    since, until = account.data_since, account.data_until
    if since is None or until is None:
        return f"No data from {account.since} to {account.until}"
    heading = f"GPU-hours from {since} to {until}"
    if (since, until) != (account.since, account.until):
        heading += (
            f" ({span(until - since)} of the {span(account.until - account.since)} asked for)"
        )
    return heading


def _row(row: UsageRow, places: int) -> Row:
    used = row.hours_used
    cells = {"NAMESPACE": row.namespace} | ({} if row.job is None else {"JOB": row.job})
    cells |= {"MODEL": row.model, "HELD": f"{row.hours_held:.{places}f}"}
    cells["USED"] = "?" if used is None else f"{used:.{places}f}"
    cells["USE"] = "?" if row.use is None else f"{row.use:.0%}"
    return Row(cells | {"UNMEASURED": f"{row.hours_unmeasured:.{places}f}"})


def show_csv(account: Account, by: str) -> None:
    """Prints the one table whose rows are by that."""
    names = [name for name in UsageRow.__struct_fields__ if name != "job" or by == "job"]
    rows: Sequence[object] = account.usage
    if by == "model":
        names, rows = list(CapacityRow.__struct_fields__), account.capacity
    if by == "request":
        names, rows = list(WaitRow.__struct_fields__), account.waits or []
        if account.waits is None and account.source == "prometheus":
            warn(f"the hours waited are not known. {account.coverage}")
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(names)
    writer.writerows([_csv_cell(getattr(row, name)) for name in names] for row in rows)
    if account.source == "nomad":
        warn(f"{_heading(account)}. {account.coverage}")
    for warning in (*_gap_sentences(account), *account.warnings):
        warn(warning)


def _csv_cell(value: object) -> object:
    """A value that a spreadsheet will not run as a formula."""
    if not isinstance(value, str):
        return value
    name = printable(value)
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name


def _gap_sentences(account: Account) -> Iterator[str]:
    for gap in sorted(account.gaps, key=lambda gap: -gap.seconds)[:_MOST_GAPS]:
        node = f"{gap.node_name} ({gap.node})" if gap.node_name else gap.node
        what = "no node reported" if node is None else f"{node} was silent or missed allocations"
        yield f"Gap: {what} for {span(gap.seconds)}, from {gap.since} to {gap.until}."
    if (more := len(account.gaps) - _MOST_GAPS) > 0:
        yield f"--json lists {plural(more, 'shorter gap')} too."
