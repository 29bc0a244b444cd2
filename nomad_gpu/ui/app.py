"""The web application: an empty page, and the view that its script fetches again and again.

A viewer's token comes in a header, from the browser's storage for that one origin. A cookie would
also go to every other port of this host.
"""

import re
import time
from dataclasses import fields
from urllib.parse import urlsplit

from flask import Flask, Response, abort, render_template, request

from nomad_gpu import text
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.settings import as_secret
from nomad_gpu.ui.audiences import Audience, Audiences
from nomad_gpu.ui.callers import is_callers
from nomad_gpu.ui.drawing import pieces_of
from nomad_gpu.ui.page import MOST_DRAWN, Page, Selection
from nomad_gpu.ui.shared_reads import Latest
from nomad_gpu.workflows.cluster.fleet import NO_NODES

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP")
_OLD_AFTER = 10.0  # seconds, after which the page gives a reading's age
_MOST_VIEWS = 16  # that are kept for one audience
_LONGEST_FILTER = 300
_HEADERS = {
    # Only sizes are in style attributes.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "style-src-attr 'unsafe-inline'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
# The statuses of a view, as page.js knows them.
_SHOWN, _NOT_READ_YET, _NEEDS_TOKEN = 200, 202, 401


def make_app(http: NomadHttp, loopback_host: str | None) -> Flask:
    """The application. `http`'s token serves only its own user, and only on a `loopback_host`."""
    app, audiences = Flask(__name__), Audiences(http)
    app.jinja_options = {"finalize": _as_text, "trim_blocks": True, "lstrip_blocks": True}
    is_linkable = urlsplit(http.address).scheme in ("http", "https")
    app.jinja_env.globals |= {"pieces_of": pieces_of, "text": text, "MOST_DRAWN": MOST_DRAWN}
    app.jinja_env.globals |= {"OLD_AFTER": _OLD_AFTER, "NO_NODES": NO_NODES}
    app.jinja_env.globals |= {"nomad_address": http.address if is_linkable else ""}

    @app.before_request
    def refuse_other_hosts() -> None:
        """Keeps a site that has pointed its own name at this machine from reading the page."""
        host = re.sub(r":\d+$", "", request.headers.get("Host", "").lower())
        if loopback_host and host not in (*_LOOPBACK_NAMES, loopback_host):
            abort(Response(f"Open this page as {loopback_host}.\n", 421, mimetype="text/plain"))

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.get("/")
    def index() -> str:
        return render_template("index.html")

    @app.get("/view")
    def view() -> tuple[str, int]:
        secret = as_secret(request.headers.get("X-Nomad-Token", ""))
        if secret is None:
            return _without_data(Latest(error=ForbiddenError("that is not a token's Secret ID")))
        is_caller = loopback_host and not secret and _comes_from_the_caller()
        found = Latest(audiences.own) if is_caller else audiences.of(secret)
        return _view_for(found.value) if found.value else _without_data(found)

    return app


def _comes_from_the_caller() -> bool:
    if any(name in request.headers for name in _PROXY_HEADERS):
        return False
    ports = (int(request.environ.get(name, 0)) for name in ("REMOTE_PORT", "SERVER_PORT"))
    return is_callers(*ports)


def _view_for(audience: Audience) -> tuple[str, int]:
    cluster = audience.cluster.latest()
    if cluster.value is None:
        return _without_data(cluster)
    # These two are read only afterwards, or they would hold up this view.
    hours, advice = audience.hours.latest(may_read=False), audience.advice.latest(may_read=False)
    page = Page(cluster.value, _selection(), hours.value, advice.value)
    node = page.chosen_node
    stats = audience.stats_of(node.id).latest() if node and node.status == "ready" else None
    # To draw a large fleet each second for each viewer would slow the readings down.
    key = page.selection, _with_age(cluster), _with_age(stats), hours.edition, advice.edition
    if (shown := audience.views.get(key)) is None:
        now = page.queue.now if page.queue else time.time()
        values = {"page": page, "cluster": cluster, "hours": hours, "stats": stats, "now": now}
        if len(audience.views) >= _MOST_VIEWS:
            audience.views.clear()
        shown = audience.views[key] = render_template("view.html", **values)
    audience.hours.latest()
    audience.advice.latest(may_read=bool(page.sweeps))
    return shown, _SHOWN


def _selection() -> Selection:
    names = (each.name for each in fields(Selection))
    return Selection(*(request.args.get(name, "")[:_LONGEST_FILTER].strip() for name in names))


def _with_age(latest: Latest[object] | None) -> object:
    """The edition of a reading whose age the page shows, together with that age."""
    if latest is None:
        return None
    return latest.edition, int(latest.age) if latest.value and latest.age > _OLD_AFTER else 0


def _without_data(latest: Latest[object]) -> tuple[str, int]:
    is_refused = isinstance(latest.error, ForbiddenError)
    status = _NEEDS_TOKEN if is_refused else _SHOWN if latest.error else _NOT_READ_YET
    return render_template("no_data.html", latest=latest, is_refused=is_refused), status


def _as_text(value: object) -> object:
    """What a template prints, with no character that could reorder or hide the text around it."""
    return text.printable(value) if type(value) is str else value
