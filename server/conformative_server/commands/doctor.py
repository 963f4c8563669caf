"""Check that this machine can serve a pair. Exits with 1 if it cannot, and says what to do."""

import os
import textwrap

from conformative_server.commands.diagnosis import diagnose
from conformative_server.commands.flags import pair_parser
from conformative_server.pair.families import read_pair


def main(argv: list[str]) -> int:
    args = pair_parser("doctor", __doc__).parse_args(argv)
    pair = read_pair(args.instruct, vars(args))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    verdicts = set()
    for verdict, topic, text in diagnose(args.instruct, pair, args.revision):
        label = f"{verdict:<6}{topic:<10}"
        print(label + textwrap.indent(text, " " * len(label)).lstrip(), flush=True)
        verdicts.add(verdict)
    return int("FAIL" in verdicts)
