"""The ways in."""

from privrec.core.data_settings import ReadSettings
from privrec.datasets.assemble import apply_filters, assemble
from privrec.datasets.synthetic_set import synthetic
from privrec.datasets.types import Dataset


def load_dataset(settings: ReadSettings) -> Dataset:
    """Read and filter the data that `settings.data` names."""
    if settings.data == "synthetic":
        return apply_filters(synthetic(), settings)
    # Imported here because every worker imports this package, and few of them read files.
    from privrec.datasets.movielens import read_movielens

    return assemble(read_movielens(settings.data), settings)
