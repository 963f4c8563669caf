"""The flags that name a pair, for every command that takes one."""

import argparse

from conformative_server.pair.config import DEFAULT_INSTRUCT


def add_base_flags(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--base", help="a name, a folder or none (default: the model that INSTRUCT was tuned from)")
    add("--base-revision", metavar="REVISION", help="a branch, tag or commit of the base")
    add("--base-quantization", metavar="METHOD", help="quantise the base as it loads, such as fp8")
    add("--expose-base", action="store_true", default=None, help="serve NAME:base and base_prompt")


def pair_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"conformative {command}", description=description)
    add = parser.add_argument
    add("instruct", nargs="?", default=DEFAULT_INSTRUCT, metavar="INSTRUCT", help="%(default)s")
    add("--revision", help="a branch, tag or commit of INSTRUCT")
    add_base_flags(parser)
    return parser
