"""The one stand-in for Nomad in unit tests.

It sits underneath `NomadHttp`, so the real requests, errors and decoding run.
tests/e2e/test_stand_in_contract.py holds it to a real agent.
"""

from support.stand_in.agent import NomadStandIn
from support.stand_in.routes import DENIED, LATE, NO_LEADER, TIMEOUT, UNANSWERED, Refusal

__all__ = ["DENIED", "LATE", "NO_LEADER", "TIMEOUT", "UNANSWERED", "NomadStandIn", "Refusal"]
