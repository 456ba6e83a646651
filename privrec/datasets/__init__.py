"""Readers, filters, splits, shards and the synthetic set."""
