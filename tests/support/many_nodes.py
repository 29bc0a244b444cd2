"""A real agent whose lists of nodes and allocations are replaced by very many copies.

It pages as Nomad does, but ignores filters, so that a command gets all that it could ever be sent.
"""

import http.client
import http.server
import json
import threading
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from urllib.parse import parse_qs, urlsplit


def node_and_allocations(cluster, client):
    """A node's entries in Nomad's two lists."""
    nodes = cluster.api.get("/v1/nodes", list, resources="true")
    query = {"namespace": "*", "resources": "true", "task_states": "false"}
    allocations = cluster.api.get("/v1/allocations", list, **query)
    (node,) = (each for each in nodes if each["ID"] == client.node_id)
    own = [each for each in allocations if each["NodeID"] == client.node_id]
    return node, [each for each in own if each["ClientStatus"] == "running"]


@contextmanager
def many_nodes(cluster, originals):
    """A server with a copy of each node and its allocations. It has an `address` and a `load`."""
    lists = {"/v1/nodes": [], "/v1/allocations": []}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.original_ids, server.load = {}, Counter()
        for number, (node, allocations) in enumerate(originals, 1):
            # The first copy of a node keeps its id, and so its report and its doorbell.
            node_id = str(uuid.uuid4()) if node["ID"] in server.original_ids else node["ID"]
            server.original_ids[node_id] = node["ID"]
            lists["/v1/nodes"].append(node | {"ID": node_id, "Name": f"gpu-{number:04}"})
            for each in allocations:
                own = {"ID": each["ID"][:8] + str(uuid.uuid4())[8:], "NodeID": node_id}
                lists["/v1/allocations"].append(each | own)
        server.lists = {path: [json.dumps(e).encode() for e in own] for path, own in lists.items()}
        server.agent_port = cluster.servers[0].ports["http"]
        server.address = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if url.path in self.server.lists:
            status, body, headers = self._page(self.server.lists[url.path], query)
        else:
            status, body, headers = self._passed_on(query.get("node_id", ""))
        self.server.load.update(
            requests=1, bytes=len(body), readings=url.path == "/v1/nodes" and "filter" not in query
        )
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):  # the command has been stopped
            self.wfile.write(body)

    do_POST = do_GET

    def _page(self, items, query):
        start = int(query.get("next_token", 0))
        end = start + (int(query.get("per_page", 0)) or len(items))
        headers = {"X-Nomad-NextToken": end} if end < len(items) else {}
        return 200, b"[" + b",".join(items[start:end]) + b"]", headers

    def _passed_on(self, node_id):
        path = self.path.replace(node_id, self.server.original_ids.get(node_id, node_id))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        agent = http.client.HTTPConnection("127.0.0.1", self.server.agent_port)
        try:
            agent.request(self.command, path, body)
            answer = agent.getresponse()
            headers = {name: text for name, text in answer.getheaders() if "Nomad" in name}
            return answer.status, answer.read(), headers
        finally:
            agent.close()

    def log_message(self, *_):
        pass
