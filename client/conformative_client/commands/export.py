"""Write a run, or the shards of one, as a single file sorted by prompt and index."""

import argparse
import sys
from pathlib import Path

from conformative_client import Run, export


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="conformative export", description=__doc__)
    add = parser.add_argument
    add("runs", type=Run, nargs="+", metavar="DIR", help="a run folder, or one for each shard")
    add("--out", type=Path, required=True, metavar="FILE", help="a .csv or .jsonl file")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    args = parser.parse_args(argv)
    count = export(args.runs, args.out, overwrite=args.overwrite)
    print(f"{args.out}: {count} samples")
    manifests = [run.manifest for run in args.runs]
    if count < (expected := sum(m.num_prompts * m.n for m in manifests)):
        print(f"Unfinished: {expected - count} of {expected} samples are missing.", file=sys.stderr)
    if len(manifests) < (total := manifests[0].shard.total):
        print(f"This is {len(manifests)} of the job's {total} shards.", file=sys.stderr)
    return 0
