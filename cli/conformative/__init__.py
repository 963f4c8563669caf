"""The `conformative` command, and the little that the server, client and evaluation share."""


class UserError(Exception):
    """A problem that the user can fix. The message gives the place, the cause and the remedy."""
