"""Check that this machine can serve a pair. Exits with 1 if it cannot, and says what to do."""

import argparse
import os
import textwrap

from conformative_server.commands.diagnosis import diagnose
from conformative_server.pair.config import DEFAULT_INSTRUCT, PairConfig
from conformative_server.pair.families import default_base


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="conformative doctor", description=__doc__)
    add = parser.add_argument
    add("instruct", nargs="?", default=DEFAULT_INSTRUCT, metavar="INSTRUCT", help="%(default)s")
    add("--revision", help="a branch, tag or commit of INSTRUCT")
    add("--base", help="(default: the model that INSTRUCT was tuned from)")
    add("--base-revision", metavar="REVISION")
    add("--base-quantization", metavar="METHOD")
    args = parser.parse_args(argv)
    pair = PairConfig(
        base=args.base or default_base(args.instruct),
        base_revision=args.base_revision,
        base_quantization=args.base_quantization,
    )

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    verdicts = set()
    for verdict, topic, text in diagnose(args.instruct, pair, args.revision):
        label = f"{verdict:<6}{topic:<10}"
        print(label + textwrap.indent(text, " " * len(label)).lstrip(), flush=True)
        verdicts.add(verdict)
    return int("FAIL" in verdicts)
