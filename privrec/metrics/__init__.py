"""Accuracy and diversity, as plain functions on arrays."""
