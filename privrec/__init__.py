"""Federated recommenders under differential privacy."""

__version__ = "0.1.0"
