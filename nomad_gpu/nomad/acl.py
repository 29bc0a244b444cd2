"""Finds out what a token may do, and what it cannot see, which Nomad's lists do not reveal."""

import secrets
from collections import defaultdict
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import quote

from nomad_gpu.errors import ForbiddenError, NomadError, NotFoundError, RefusedError
from nomad_gpu.nomad.http import OWN_TOKEN, NomadHttp

Rules = dict[str, Any]

ACLS_ARE_OFF = "ACL support disabled"  # as Nomad words it
USER_POLICIES = "the policy from `nomad-gpu policy viewer` or `nomad-gpu policy user NAMESPACE`"
USER_POLICY_FIX = f"use a token with {USER_POLICIES}"
_UUID_LENGTH = 36


def require_every_namespace(http: NomadHttp) -> None:
    """Raises NomadError unless the token can read jobs in every namespace.

    Only a `*` rule covers unknown namespaces, and only a more exact rule can override it. So one
    name is tried for `*`, and one for each other pattern in the token's rules.
    """
    for pattern in sorted({"*", *_capabilities(policies(http) or [])}):
        try:
            with suppress(NotFoundError):
                http.get("/v1/job/-", object, namespace=pattern.replace("*", secrets.token_hex(8)))
        except ForbiddenError as error:
            raise ForbiddenError(
                f"{http.token} cannot read jobs in {_named(pattern)}, so allocations may be "
                "hidden from it",
                error.status,
                fix="use a token with the policy that `nomad-gpu policy` prints",
                answer=error.answer,
            ) from None


def sees_every_namespace(http: NomadHttp) -> bool:
    """Whether Nomad's lists show the token every job and allocation."""
    try:
        require_every_namespace(http)
    except NomadError as error:
        if error.status is None or error.is_transient:
            raise
        return False
    return True


def require_namespace(http: NomadHttp, namespace: str) -> None:
    """Raises RefusedError unless the token can read jobs in that namespace."""
    try:
        with suppress(NotFoundError):
            http.get("/v1/job/-", object, namespace=namespace)
    except ForbiddenError:
        cause = f'the token may not read jobs in namespace "{namespace}"'
        raise RefusedError(cause, fix=USER_POLICY_FIX) from None


def acls_are_on(http: NomadHttp) -> bool:
    """Whether the cluster has ACLs. Without them, nothing is hidden from anyone."""
    try:
        token = http.get(OWN_TOKEN, dict[str, Any])
    except NomadError as error:
        if error.status is None or (error.is_transient and ACLS_ARE_OFF not in error.answer):
            raise
        return ACLS_ARE_OFF not in error.answer
    return token.get("AccessorID") != "acls-disabled"


class Rights(NamedTuple):
    """What is equal for the tokens that may do the same."""

    type: str
    policies: frozenset[str] = frozenset()
    roles: frozenset[str] = frozenset()
    identity: str = ""  # a digest of a workload identity, which has rights beyond its policies


def rights_of(http: NomadHttp) -> Rights:
    """The token's rights, which are the same for any if ACLs are off.

    Raises ForbiddenError if ACLs are on and the token is missing or not valid, whatever the
    anonymous policy allows.
    """
    try:
        token = http.get(OWN_TOKEN, dict[str, Any])
    except NomadError as error:
        if ACLS_ARE_OFF in error.answer:
            return Rights(ACLS_ARE_OFF)
        if not isinstance(error, ForbiddenError | NotFoundError):
            raise
        token = {}
    accessor, secret = token.get("AccessorID", "anonymous"), http.token.secret
    if accessor == "acls-disabled":
        return Rights(ACLS_ARE_OFF)
    if accessor == "anonymous" or not secret:
        cause = "the token is not valid, or has expired" if secret else "this cluster has ACLs"
        raise ForbiddenError(cause, 403, fix=USER_POLICY_FIX)
    roles = frozenset(each["ID"] for each in token.get("Roles") or ())
    identity = "" if len(secret) == _UUID_LENGTH else sha256(secret.encode()).hexdigest()
    return Rights(token.get("Type", ""), frozenset(token.get("Policies") or ()), roles, identity)


def policies(http: NomadHttp) -> list[Rules] | None:
    """The token's rules, or None if it may do anything."""
    try:
        # This comes first: asking for policies while ACLs are off puts errors in the agent's log.
        token = http.get(OWN_TOKEN, dict[str, Any])
        if token.get("Type") == "management" or token.get("AccessorID") == "acls-disabled":
            return None
    except NomadError as error:
        if ACLS_ARE_OFF in error.answer:
            return None
        if error.status is None or error.is_transient:
            raise
    try:
        names = [each["Name"] for each in http.get("/v1/acl/policies", list[dict[str, Any]])]
    except NomadError as error:
        if ACLS_ARE_OFF in error.answer:
            return None
        raise
    found = [http.get(f"/v1/acl/policy/{quote(name)}", dict[str, Any]) for name in names]
    return [policy.get("RulesJSON") or {} for policy in found]


def cannot_stop_in(rules: list[Rules]) -> list[str]:
    """The namespaces in which the token may not stop allocations.

    This is read from the rules, since the only other way to find out is to stop something.
    """
    granted = _capabilities(rules)
    granted.setdefault("*", set())
    return [
        _named(pattern)
        for pattern, may in granted.items()
        if "deny" in may or "alloc-lifecycle" not in may
    ]


def may_write_nodes(rules: list[Rules]) -> bool:
    granted = {(each.get("Node") or {}).get("Policy") for each in rules}
    return "write" in granted and "deny" not in granted


def _capabilities(rules: list[Rules]) -> dict[str, set[str]]:
    granted: dict[str, set[str]] = defaultdict(set)
    for namespace in (each for policy in rules for each in policy.get("Namespaces") or ()):
        granted[namespace["Name"]].update(namespace.get("Capabilities") or ())
    return granted


def _named(pattern: str) -> str:
    return "every namespace" if pattern == "*" else f'namespace "{pattern}"'
