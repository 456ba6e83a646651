"""Readers, filters, splits, shards and the synthetic set."""

from privrec.datasets.load import from_frame, load_dataset
from privrec.datasets.shards import shard_users
from privrec.datasets.splits import split_dataset
from privrec.datasets.synthetic_set import synthetic
from privrec.datasets.types import PART_NAMES, Catalogue, Dataset, Histories, Split

__all__ = [
    "PART_NAMES",
    "Catalogue",
    "Dataset",
    "Histories",
    "Split",
    "from_frame",
    "load_dataset",
    "shard_users",
    "split_dataset",
    "synthetic",
]
