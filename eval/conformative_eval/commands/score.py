"""Measure the diversity and quality of texts from any generator."""

import argparse
import json

from conformative import UserError
from conformative_client.commands.options import (
    SOURCES,
    TEXT_READING,
    add_reading_options,
    reading_given,
)
from conformative_eval.commands.options import (
    add_reference_options,
    add_scoring_options,
    reference_given,
    scoring_given,
)
from conformative_eval.reading import Reading, read_set
from conformative_eval.report.tables import scores_table
from conformative_eval.scoring import score
from conformative_eval.scoring.design import cut_to_longest
from conformative_eval.scoring.options import Scoring


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="conformative score", description=__doc__)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help=f"a run folder; {SOURCES}. Several are compared")
    add("--prompts", metavar="FILE", help="the requests that an input of batch output answers")
    add("--json", action="store_true", help="print JSON, with each prompt's scores")
    add_reading_options(parser, *TEXT_READING)
    add_reference_options(parser)
    add_scoring_options(parser)
    args = parser.parse_args(argv)
    options = Scoring.parse(scoring_given(args), "options")
    if len(set(args.inputs)) < len(args.inputs):
        raise UserError("an input is named twice.")

    given = reading_given(args)
    sets = {name: read_set(name, prompts=args.prompts, **given) for name in args.inputs}
    notes = []
    if reference := reference_given(args):
        cut, num_words = cut_to_longest(reference.texts, {n: s.texts for n, s in sets.items()})
        if cut != reference.texts:
            notes.append(f"References are cut to the longest sample's length, {num_words} words.")
        reference = Reading(cut, reference.notes)

    scores = score(sets, reference, options)
    scores.notes[:0] = notes
    # In ASCII, so that it is JSON whatever the encoding of the output.
    print(json.dumps(scores.model_dump(), indent=1) if args.json else scores_table(scores))
    return 0
