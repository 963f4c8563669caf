"""The `dataset`, `score`, `run` and `tune` commands."""
