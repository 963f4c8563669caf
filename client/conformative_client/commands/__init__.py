"""The `generate` and `export` commands."""
