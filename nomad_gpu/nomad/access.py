"""Finds out what a token cannot see, which Nomad's lists do not reveal."""

import secrets
from typing import Any
from urllib.parse import quote

from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp


def require_every_namespace(http: NomadHttp) -> None:
    """Only a `*` rule covers unknown namespaces, and only a more exact rule can override it."""
    for pattern in sorted({"*", *_namespace_rules(http)}):
        try:
            http.get("/v1/job/-", object, namespace=pattern.replace("*", secrets.token_hex(8)))
        except NomadError as error:
            if error.status == 403:
                which = "every namespace" if pattern == "*" else f'namespace "{pattern}"'
                raise NomadError(
                    f"the Nomad token cannot read jobs in {which}, so allocations may be hidden "
                    "from it; give it the policy that `nomad-gpu policy` prints",
                    error.status,
                ) from None
            if error.status != 404:
                raise


def _namespace_rules(http: NomadHttp) -> set[str]:
    try:
        if http.get("/v1/acl/token/self", dict[str, Any]).get("Type") == "management":
            return set()
    except NomadError as error:
        if error.status is None:
            raise
    try:
        names = [each["Name"] for each in http.get("/v1/acl/policies", list[dict[str, Any]])]
    except NomadError as error:
        if "ACL support disabled" in str(error):
            return set()
        raise
    policies = [http.get(f"/v1/acl/policy/{quote(name)}", dict[str, Any]) for name in names]
    rules = [(policy.get("RulesJSON") or {}).get("Namespaces") or [] for policy in policies]
    return {namespace["Name"] for namespaces in rules for namespace in namespaces}
