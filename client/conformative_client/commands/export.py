"""Write a run, or the shards of one, as a single file sorted by prompt and index."""

import argparse
from pathlib import Path

from conformative_client import Run, export


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="conformative export", description=__doc__)
    add = parser.add_argument
    add("runs", type=Run, nargs="+", metavar="DIR", help="a run folder, or one for each shard")
    add("--out", type=Path, required=True, metavar="FILE", help="a .jsonl, .parquet or .csv file")
    add("--messages", action="store_true", help="write each sample as a whole chat, to train on")
    add("--drop-duplicates", action="store_true", help="keep the first of a prompt's equal replies")
    add("--drop-cut-off", action="store_true", help="leave out replies that met the token limit")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    args = parser.parse_args(argv)
    print(f"{args.out}: {export(**vars(args))} samples")
    return 0
