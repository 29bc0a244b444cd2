"""The dashboard's queries, with their variables filled in as Grafana does."""

import json
import re

from support.prometheus import MONITORING

DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
VARIABLES = {each["name"]: each for each in DASHBOARD["templating"]["list"]}

_SCRAPE_INTERVAL = 15  # what a data source assumes
_ROUND_INTERVALS = [15, 20, 30, 60, 120, 300, 600, 900, 1200, 1800, 3600, 7200, 10800, 21600, 43200]
_PANEL_WIDTH = 500  # in pixels, each of which gets a point


def interval_of(panel, seconds):
    exact = seconds / panel.get("maxDataPoints", _PANEL_WIDTH)
    return min(_ROUND_INTERVALS, key=lambda each: abs(each - exact))


def filled_in(query, seconds, interval=_SCRAPE_INTERVAL, nodes=()):
    """A query over a range of that many seconds, with some values of `node` chosen."""
    values = {
        "node": "|".join(each.replace(".", r"\\.") for each in nodes),
        "namespace": ".*",
        "__range": f"{seconds}s",
        "__interval": f"{interval}s",
        "__interval_ms": str(interval * 1000),
        "__rate_interval": f"{max(interval + _SCRAPE_INTERVAL, 4 * _SCRAPE_INTERVAL)}s",
    }
    return re.sub(r"\$([a-z_]+)", lambda name: values[name[1]], query)


def queries_of(title, seconds, nodes=()):
    interval = interval_of(PANELS[title], seconds)
    return [filled_in(each["expr"], seconds, interval, nodes) for each in PANELS[title]["targets"]]


def node_choices(server, seconds, **fields):
    """What the Node menu shows for each of its values."""
    variable = VARIABLES["node"]
    query = filled_in(re.fullmatch(r"query_result\((.*)\)", variable["query"])[1], seconds)
    choices = {}
    for series in server.api("query", query=query, **fields)["result"]:
        labels = ",".join(f'{name}="{value}"' for name, value in series["metric"].items())
        line = f"{{{labels}}} {series['value'][1]} {series['value'][0] * 1000}"
        found = re.search(variable["regex"].strip("/").replace("(?<", "(?P<"), line)
        assert found["value"] not in choices
        choices[found["value"]] = found["text"]
    return choices
