"""An empirical lower bound on ε, from canaries sent through the real client and server code."""

from privrec.attacks.audit.findings import ClientFinding, audit_client
from privrec.attacks.audit.record_sensitivity import longest_gradient
from privrec.attacks.audit.rehearsal import Connect, Subject
from privrec.attacks.audit.sensitivity import LargestMove, largest_move

__all__ = [
    "ClientFinding",
    "Connect",
    "LargestMove",
    "Subject",
    "audit_client",
    "largest_move",
    "longest_gradient",
]
