"""The metrics, as plain functions of texts and arrays."""


class Undefined(ValueError):
    """The metric has no value for this input. The message says why."""
