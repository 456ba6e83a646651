"""Accuracy, diversity and bias, as plain functions on arrays."""
