"""Measure the diversity and quality of texts from any generator."""

import argparse
from pathlib import Path

from conformative import UserError
from conformative_client import Run
from conformative_eval.commands.options import add_scoring_options, scoring_given
from conformative_eval.report.tables import scores_table
from conformative_eval.scoring import score
from conformative_eval.scoring.design import cut_to_longest
from conformative_eval.scoring.options import Scoring
from conformative_eval.texts import read_texts


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="conformative score", description=__doc__)
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a run folder, or a JSONL or CSV file with prompt and text; several are compared",
    )
    add("--reference", type=Path, metavar="FILE", help="human texts, in the same form")
    add("--json", action="store_true", help="print JSON, with each prompt's scores")
    add_scoring_options(parser)
    args = parser.parse_args(argv)
    options = Scoring.parse(scoring_given(args), "options")
    if len(set(args.inputs)) < len(args.inputs):
        raise UserError("an input is named twice.")

    sets = {name: read_texts(name) for name in args.inputs}
    notes = []
    for name, texts in sets.items():
        if Path(name).is_dir():
            manifest = Run(name).manifest
            if num_missing := manifest.num_prompts * manifest.n - len(texts):
                notes.append(f"{name}: samples that failed or are yet to come: {num_missing}.")
    whole = read_texts(args.reference) if args.reference else []
    reference, num_words = cut_to_longest(whole, sets)
    if reference != whole:
        notes.append(f"References are cut to the longest sample's length, {num_words} words.")

    scores = score(sets, reference, options)
    scores.notes[:0] = notes
    print(scores.model_dump_json(indent=1) if args.json else scores_table(scores))
    return 0
