"""Sample every prompt of a file into a run folder. The same command again resumes."""

import argparse
from pathlib import Path

from conformative_client import Shard, generate, read_prompts
from conformative_client.commands.options import (
    PROMPT_READING,
    SOURCES,
    add_reading_options,
    add_sampling_options,
    add_server_options,
    reading_given,
    server_from,
    settings_from,
)
from conformative_client.run import SAMPLES


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="conformative generate", description=__doc__)
    add = parser.add_argument
    add("prompts", metavar="PROMPTS", help=SOURCES)
    add("--out", type=Path, required=True, metavar="DIR", help="the run folder")
    add("-n", type=int, default=1, help="samples for each prompt (default: 1)")
    add("--shard", type=_shard, default=Shard(), metavar="I/N", help="do part I of N, from 1/N")
    add("--quiet", action="store_true", help="show no progress")
    add_reading_options(parser, *PROMPT_READING)
    add_sampling_options(parser)
    add_server_options(parser)
    args = parser.parse_args(argv)
    settings, server = settings_from(args), server_from(args)
    prompts = read_prompts(args.prompts, **reading_given(args))
    run = generate(
        prompts, args.out, settings, server, n=args.n, shard=args.shard, progress=not args.quiet
    )
    print(run.path / SAMPLES)
    return 0


def _shard(text: str) -> Shard:
    number, _, total = text.partition("/")
    if not (number.isdecimal() and total.isdecimal()):
        raise argparse.ArgumentTypeError("expected I/N, like 1/4")
    return Shard(int(number), int(total))
