"""What can stand between a client and an agent: a proxy, a login, or a unix socket.

Each listens on loopback, and passes bytes only to the one port that it is given.
"""

import base64
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError):
            if self.server.tls:
                self.request = self.server.tls.wrap_socket(self.request, server_side=True)
            with self.request:
                self._relay()

    def _relay(self):
        head = b""
        while b"\r\n\r\n" not in head:
            if not (more := self.request.recv(65536)):
                return
            head += more
        self.server.seen.append(head.partition(b"\r\n")[0].decode())
        if self.server.wants not in head:
            status = b"407 Login" if self.server.wants.startswith(b"\nProxy") else b"401 Login"
            self.request.sendall(b"HTTP/1.1 " + status + b"\r\nContent-Length: 0\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", self.server.agent_port)) as agent:
            if head.startswith(b"CONNECT"):
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                agent.sendall(head)
            while True:
                for source in select.select([self.request, agent], [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    (self.request if source is agent else agent).sendall(data)


@contextmanager
def relay(agent_port, *, path=None, login="", header="Authorization", tls=None):
    """Has `host`, unless it is at a `path`, and the first line of each connection in `seen`."""
    if path:
        server = socketserver.ThreadingUnixStreamServer(str(path), _Relay)
    else:
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay)
        server.host = f"127.0.0.1:{server.server_address[1]}"
    server.daemon_threads, server.agent_port, server.tls, server.seen = True, agent_port, tls, []
    wanted = f"\n{header}: Basic {base64.b64encode(login.encode()).decode()}\r"
    server.wants = wanted.encode() if login else b""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
