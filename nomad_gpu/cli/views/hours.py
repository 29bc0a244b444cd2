"""Shows GPU-hours as a table, JSON or CSV. What is not known is never shown as 0."""

import csv
import sys

from nomad_gpu.cli.views.output import print_json, print_table, say, say_wrapped, warn
from nomad_gpu.cluster.usage.hours import Account, Gap, Hours, summed
from nomad_gpu.text import plural, printable, span, timestamp

_MOST_GAPS = 10  # in sentences; JSON has them all
_LEAST_MEASURED = 0.25  # of what was held, for a percentage to say anything of it
_FORMULA_STARTS = ("=", "+", "-", "@")


def show_table(account: Account, by_job: bool) -> None:
    period, rows = account.period, summed(account.hours, by_job)
    say(f"GPU-hours from {timestamp(period.start)} to {timestamp(period.end)}", "bold")
    if rows:
        names = ["NAMESPACE", "JOB", "MODEL"] if by_job else ["NAMESPACE", "MODEL"]
        places = 2 if rows[0].held >= 1 else 4
        cells = [_cells(row, places) for row in rows]
        print_table([*names, "HELD", "USED", "USE", "UNMEASURED"], cells)
        if any(row.unmeasured >= row.held / 100 for row in rows):
            say_wrapped("USED and USE leave out the UNMEASURED hours, whose use is not known.", 0)
    else:
        say("No allocation is known to have held a GPU.")
    say_wrapped(account.coverage, 0)
    for sentence in _gap_sentences(account):
        say_wrapped(sentence, 0, 2, "yellow")
    for warning in account.warnings:
        warn(warning)


def _cells(row: Hours, places: int) -> list[str]:
    names = [row.namespace, row.model] if row.job is None else [row.namespace, row.job, row.model]
    held, used, unmeasured = (f"{each:.{places}f}" for each in (row.held, row.used, row.unmeasured))
    is_telling = row.measured >= row.held * _LEAST_MEASURED
    use = f"{row.used_ratio:.0%}" if row.used_ratio is not None and is_telling else "?"
    return [*names, held, used if row.measured else "?", use, unmeasured]


def show_json(account: Account, by_job: bool) -> None:
    print_json(
        {
            "source": account.source,
            "since": timestamp(account.period.start),
            "until": timestamp(account.period.end),
            "by": "job" if by_job else "namespace",
            "usage": [_fields(row) for row in summed(account.hours, by_job)],
            "coverage": account.coverage,
            "gaps": list(map(_gap_as_json, account.gaps)),
            "warnings": list(account.warnings),
        }
    )


def _fields(row: Hours) -> dict[str, str | float | None]:
    fields: dict[str, str | float | None] = {"namespace": row.namespace}
    if row.job is not None:
        fields["job"] = row.job
    return fields | {
        "model": row.model,
        "hours_held": round(row.held, 6),
        "hours_used": round(row.used, 6) if row.measured else None,
        "hours_unmeasured": round(row.unmeasured, 6),
    }


def _gap_as_json(gap: Gap) -> dict[str, object]:
    return {
        "node": gap.node,
        "since": timestamp(gap.period.start),
        "until": timestamp(gap.period.end),
        "seconds": round(gap.period.seconds),
    }


def show_csv(account: Account, by_job: bool) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_fields(Hours("", "" if by_job else None, "")))
    for row in summed(account.hours, by_job):
        writer.writerow(_as_text(v) if isinstance(v, str) else v for v in _fields(row).values())
    if account.source == "nomad":
        warn(account.coverage)
    for warning in (*_gap_sentences(account), *account.warnings):
        warn(warning)


def _as_text(name: str) -> str:
    """A name that a spreadsheet will not run as a formula."""
    name = printable(name)
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name


def _gap_sentences(account: Account) -> list[str]:
    sentences = []
    for node, period in sorted(account.gaps, key=lambda gap: -gap.period.seconds)[:_MOST_GAPS]:
        what = "no node reported" if node is None else f"{node} was silent or missed allocations"
        when = f"from {timestamp(period.start)} to {timestamp(period.end)}"
        sentences.append(f"Gap: {what} for {span(period.seconds)}, {when}.")
    if more := len(account.gaps) - len(sentences):
        sentences.append(f"--json lists {plural(more, 'shorter gap')} too.")
    return sentences
