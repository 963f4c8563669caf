"""The `conformative` command, and the error type that all its packages share."""


class UserError(Exception):
    """A problem that the user can fix. The message gives the place, the cause and the remedy."""
