"""Settings, errors and formats that every other package shares."""
