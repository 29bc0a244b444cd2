"""A loopback proxy in front of one Nomad agent, which counts bytes and spoils chosen requests."""

import http.client
import http.server
import select
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from urllib.parse import parse_qs, urlsplit

FAIL = "fail"  # answers 500, and does not pass the request on
DROP = "drop"  # passes it on, and hangs up without the answer
DELAY = "delay"  # passes it on only once the client has given up


class _Handler(http.server.BaseHTTPRequestHandler):
    def _serve(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        trouble = proxy.trouble(self.command, self.path)
        if trouble:
            proxy.spoiled.append(f"{self.command} {urlsplit(self.path).path}")
        with suppress(OSError, http.client.HTTPException):
            if trouble == FAIL:
                return self._answer(500, b"rpc error: No cluster leader", {})
            if trouble == DELAY:
                select.select([self.connection], [], [], 60)
            agent = http.client.HTTPConnection("127.0.0.1", proxy.agent_port)
            try:
                agent.request(self.command, self.path, body, dict(self.headers))
                answer = agent.getresponse()
                data = answer.read()
            finally:
                agent.close()
            is_stale = "stale" in parse_qs(urlsplit(self.path).query)
            if not self.path.startswith("/v1/agent/"):  # which the agent answers by itself
                proxy.sent["any server" if is_stale else "leader"] += len(data)
            proxy.requests.append(f"{self.command} {self.path}")
            if not trouble:
                headers = {k: v for k, v in answer.getheaders() if k.startswith("X-Nomad")}
                try:
                    self._answer(answer.status, data, headers)
                except OSError:
                    proxy.given_up.append(f"{self.command} {self.path}")
        return None

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _answer(self, status, data, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def faulty_proxy(agent):
    """Its `trouble` is asked about each request, and gives FAIL, DROP, DELAY or None."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.agent_port, proxy.trouble = agent.ports["http"], lambda method, path: None
        proxy.address = f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.sent, proxy.requests, proxy.spoiled = Counter(), [], []
        proxy.given_up = []  # the requests whose client left before the answer, to ask again
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def each_once(trouble, name_of):
    """Spoils the first request of each name. For a read, also the client's quick retries."""
    seen = Counter()

    def choose(method, path):
        name = name_of(method, path)
        seen[name] += 1
        return trouble if seen[name] <= (3 if method == "GET" and trouble != FAIL else 1) else None

    return choose
