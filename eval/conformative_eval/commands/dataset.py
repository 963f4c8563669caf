"""Build the paper's subset of WritingPrompts: prompts, incipits and human stories."""

import argparse
from pathlib import Path

from tqdm import tqdm

from conformative import UserError
from conformative_client import read_records
from conformative_client.commands.options import (
    SOURCES,
    TEXT_READING,
    add_reading_options,
    reading_given,
)
from conformative_eval.commands.options import at_least
from conformative_eval.corpus.sources import read_pairs
from conformative_eval.corpus.subset import Recipe, build
from conformative_eval.models.tokens import PAPER_TOKENIZER, Cutter


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="conformative dataset", description=__doc__)
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help=f"the fairseq archive, its folder or a .wp_source file; {SOURCES}",
    )
    add("--out", type=Path, required=True, metavar="FILE", help="a .jsonl file")
    add("--stories", type=at_least(1), metavar="N", help="of each prompt (default: %(default)s)")
    add("--incipit-tokens", type=at_least(0), metavar="N", help="(default: %(default)s)")
    add("--max-tokens", type=at_least(1), metavar="N", help="after it (default: %(default)s)")
    add("--tokenizer", default=PAPER_TOKENIZER, help="or a model's id (default: %(default)s)")
    add("--exclude", type=Path, metavar="FILE", help="prompts to drop, or phrases, one a line")
    add_reading_options(parser, *TEXT_READING)
    parser.set_defaults(**Recipe()._asdict() | {"exclude": None})
    args = parser.parse_args(argv)
    if args.out.suffix.lower() != ".jsonl":
        raise UserError(f"{args.out}: the corpus is written as JSONL, so name it *.jsonl.")
    if args.out.exists() and Path(args.source).exists() and args.out.samefile(args.source):
        raise UserError(f"{args.out} is the source. Write to another file.")

    records = read_records(args.exclude, ("prompt",)) if args.exclude else ()
    exclude = [record.text("prompt") for record in records]
    recipe = Recipe(args.stories, args.incipit_tokens, args.max_tokens, exclude)
    cutter = Cutter(args.tokenizer)
    pairs = tqdm(read_pairs(args.source, **reading_given(args)), unit=" stories", disable=None)
    tally = build(pairs, args.out, recipe, cutter)

    print(f"{args.out}: {tally.num_prompts} prompts, {tally.num_stories} stories")
    for reason, count in tally.dropped.most_common():
        print(f"dropped {count:>7}: {reason}")
    for phrase in tally.unused_exclusions:
        print(f"no prompt matches the exclusion {phrase!r}")
    return 0
