"""Federated recommenders under differential privacy."""

from privrec.core.quiet import silence_reporting

__version__ = "0.1.0"

silence_reporting()
