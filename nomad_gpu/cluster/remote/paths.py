"""The paths of the fleet's variables under `nomad-gpu/`. The ACL policies follow these.

An `exchange` is the random id of one run of one command.
"""

DOORBELLS, REQUESTS, REPLIES, ROLLOUTS = "doorbells/", "requests/", "replies/", "rollouts/"
LONGEST_NAMESPACE = 64  # a path has at most 128 characters


def doorbell(node_id: str) -> str:
    """What an idle node blocks on, and an operator writes to after a request.

    A blocking read of a variable that is not there wakes for every other one. A node may not make
    its request variable, but it may make this, since to ring it starts nothing.
    """
    return DOORBELLS + node_id


def request(node_id: str, exchange: str = "") -> str:
    return f"{REQUESTS}{node_id}/{exchange}"


def reply(exchange: str, node_id: str = "") -> str:
    return f"{REPLIES}{exchange}/{node_id}"


def history(node_id: str) -> str:
    return f"history/{node_id}"


def stops(namespace: str, node_id: str) -> str:
    """The part of a node's history that the owners of one namespace's jobs may be let read."""
    return f"stops/{namespace[:LONGEST_NAMESPACE]}/{node_id}"
