"""Answers the requests of a `NomadHttp` from a table of routes, without a socket.

A route is a method and a path in which `*` stands for anything, as in "GET /v1/job/*/summary".
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec
import urllib3

from nomad_gpu.config import NomadAccess
from nomad_gpu.nomad.http import NomadHttp


class Refusal(Exception):
    """An answer with an error status. A route raises it, or a test gives it to `fail`."""

    def __init__(self, status, text):
        self.status, self.text = status, text


DENIED = Refusal(403, "Permission denied")
NO_LEADER = Refusal(500, "rpc error: No cluster leader")
TIMEOUT = "timeout"  # the request never arrives
UNANSWERED = "unanswered"  # it is carried out, and the answer is lost
LATE = "late"  # it times out, and is carried out just after the next request


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict[str, str]
    body: object

    def parts_for(self, route):
        """What stands for each `*` of the route, or None if the request is not for it."""
        found = _pattern(route).fullmatch(f"{self.method} {self.path}")
        return found and [unquote(part) for part in found.groups()]

    def is_for(self, route):
        return self.parts_for(route) is not None


@cache
def _pattern(route):
    return re.compile("(.*)".join(map(re.escape, route.split("*"))))


class Routes:
    """An agent that has no routes yet. `http` is a client of it, and `requests` its log."""

    def __init__(self):
        self.index = 1  # Raft's. A blocking query is answered at once, whatever it waits for
        self.requests = []
        self._answers, self._on_their_way = {}, []
        self._troubles = defaultdict(list)
        self.http = NomadHttp(NomadAccess(address="http://stand-in.invalid"), environ={})
        self.http._connections = self

    def serve(self, route, answer):
        """Adds a route, which comes before all earlier ones.

        The answer is Nomad's JSON as Python values, or a function that is given the request and
        what stands for each `*`. A list is served a page at a time, if the request asks for that.
        """
        self._answers.pop(route, None)
        self._answers[route] = answer

    def fail(self, route, *troubles):
        """Spoils the next requests for a route, each by a Refusal or one of the three losses."""
        for trouble in troubles:  # after DENIED the client asks again, in case of a restart
            self._troubles[route] += [trouble] * (2 if trouble is DENIED else 1)

    def trouble_for(self, request):
        for route, troubles in self._troubles.items():
            if troubles and request.is_for(route):
                return troubles.pop(0)
        return None

    def asked(self, route):
        """The requests so far for a route, spoiled or not."""
        return [each for each in self.requests if each.is_for(route)]

    def along(self, route):
        """With `request`, this is what `NomadHttp` needs of its connections."""
        return self

    def request(self, method, url, body, **_):
        target = urlsplit(url)
        query = dict(parse_qsl(target.query, keep_blank_values=True))
        request = Request(method, target.path, query, body and msgspec.json.decode(body))
        self.requests.append(request)
        trouble = self.trouble_for(request)
        response = self._respond(request) if trouble in (None, UNANSWERED) else None
        while self._on_their_way:
            self._respond(self._on_their_way.pop())
        if trouble is LATE:
            self._on_their_way.append(request)
        if isinstance(trouble, Refusal):
            return _refusal(trouble)
        if trouble:
            raise urllib3.exceptions.ReadTimeoutError(None, url, "timed out")
        return response

    def _respond(self, request):
        self.index += request.method != "GET"
        try:
            answer = self._answer(request)
        except Refusal as refusal:
            return _refusal(refusal)
        headers = {"X-Nomad-Index": str(self.index)}
        if isinstance(answer, list) and (size := int(request.query.get("per_page", 0))):
            start = int(request.query.get("next_token", 0))
            if start + size < len(answer):
                headers["X-Nomad-NextToken"] = str(start + size)
            answer = answer[start : start + size]
        return urllib3.HTTPResponse(msgspec.json.encode(answer), headers, 200)

    def _answer(self, request):
        for route, answer in reversed(self._answers.items()):
            if (parts := request.parts_for(route)) is not None:
                return answer(request, *parts) if callable(answer) else answer
        raise AssertionError(f"the stand-in has no route for {request.method} {request.path}")


def _refusal(refusal):
    return urllib3.HTTPResponse(refusal.text.encode(), status=refusal.status)
