"""A run's data, folder, evaluation and result."""
