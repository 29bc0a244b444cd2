"""Nomad Variables, with check-and-set and locks. A lock expires when a test says so."""

import time
import uuid

from support.stand_in.routes import Refusal


class StoredVariables:
    """The variables of one namespace. `by_path` has each as Nomad gives it."""

    def __init__(self, routes):
        self.by_path, self._routes = {}, routes
        routes.serve("GET /v1/vars", self.listed)
        routes.serve("GET /v1/var/*", lambda request, path: self._get(path))
        routes.serve("PUT /v1/var/*", self._put)
        routes.serve("DELETE /v1/var/*", self._delete)

    def store(self, path, items, lock=None):
        self._routes.index += 1
        stamps = {"ModifyIndex": self._routes.index, "ModifyTime": time.time_ns()}
        self.by_path[path] = {"Path": path, "Items": items, "Lock": lock, **stamps}
        return self.by_path[path]

    def expire_locks(self):
        for path, variable in list(self.by_path.items()):
            if variable["Lock"]:
                self.store(path, variable["Items"])

    def listed(self, request):
        paths = sorted(p for p in self.by_path if p.startswith(request.query.get("prefix", "")))
        return [self.by_path[path] | {"Items": None} for path in paths]

    def _get(self, path):
        if path not in self.by_path:
            raise Refusal(404, "variable not found")
        return self.by_path[path]

    def _put(self, request, path):
        query, items = request.query, request.body.get("Items")
        before = self.by_path.get(path, {"ModifyIndex": 0, "Lock": None})
        if "lock-renew" in query or "lock-release" in query:
            if self._get(path)["Lock"] != request.body["Lock"]:
                raise Refusal(409, "the lock is not held by this caller")
            return before if "lock-renew" in query else self.store(path, before["Items"])
        if before["Lock"] or int(query.get("cas", before["ModifyIndex"])) != before["ModifyIndex"]:
            raise Refusal(409, "conflict")
        return self.store(
            path, items, {"ID": str(uuid.uuid4())} if "lock-acquire" in query else None
        )

    def _delete(self, request, path):
        self.by_path.pop(path, None)
