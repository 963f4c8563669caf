"""Telling the user of a choice that was made for them."""

import sys


def notify(message: str) -> None:
    print(message, file=sys.stderr)
