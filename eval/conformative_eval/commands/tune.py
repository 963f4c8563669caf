"""Find the most diverse setting for your prompts, within a stated loss of quality.

It tries mixtures and plain sampling on two thirds of the prompts, and confirms the best of each on
the rest. The same command again resumes.
"""

import argparse
import math
import shlex
from pathlib import Path

from conformative import UserError
from conformative.processes import unwind_on_signals
from conformative_client import Server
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
from conformative_client.notices import notify
from conformative_eval.commands.options import (
    add_reference_options,
    add_scoring_options,
    at_least,
    reference_given,
    scoring_given,
)
from conformative_eval.scoring.catalogue import JUDGED, PAPER_PER_PROMPT
from conformative_eval.scoring.options import Scoring
from conformative_eval.study.inputs import read_inputs
from conformative_eval.study.spec import Pair
from conformative_eval.tuning.choice import MAX_LOSS, Goal
from conformative_eval.tuning.grid import MIN_P, candidates, default_grids, parse_grid
from conformative_eval.tuning.report import terminal_summary, write_tuning
from conformative_eval.tuning.sweep import Tuner

_REFERENCE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    settings = settings_from(args)
    if settings.temperature == 0:
        raise UserError("at temperature 0 every sample is the same, so there is nothing to tune.")
    grids = [parse_grid(text) for text in args.grid] or default_grids(settings)
    tried = candidates(settings, grids, args.temperatures, args.tried_min_p)
    inputs = read_inputs(args.prompts, **reading_given(args))
    if reference := reference_given(args):
        inputs = inputs._replace(stories=reference.texts)
        for note in reference.notes:
            notify(f"{args.reference}: {note}")
    refusal_inputs = None
    if args.refusal_prompts:
        refusal_inputs = read_inputs(args.refusal_prompts, last_reply=args.last_reply)

    server, pair = server_from(args), Pair()
    if args.serve:
        server = Server(**server.model_dump(exclude={"url"}))
        pair = Pair(instruct=args.serve[0], serve=args.serve[1:])
    scoring = Scoring.parse(scoring_given(args), "options")
    if args.diversity in JUDGED and not scoring.judge_url:
        raise UserError(f"--diversity {args.diversity} needs --judge-url.")
    best_measure = "distinct_usable" if scoring.judge_url else Goal().diversity
    goal = Goal(args.diversity or best_measure, MAX_LOSS | dict(args.max_loss))
    tuner = Tuner(args.out, settings, scoring, server, pair, goal, args.n)

    unwind_on_signals()
    tuning, texts = tuner.tune(inputs, tried, refusal_inputs)
    page = write_tuning(tuning, texts, args.out)
    print(terminal_summary(tuning), page, sep="\n")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="conformative tune", description=__doc__)
    add = parser.add_argument
    add("prompts", metavar="PROMPTS", help=SOURCES)
    add("--out", type=Path, required=True, metavar="DIR", help="for the samples and the report")
    add("-n", type=at_least(1), default=8, help="samples for each prompt and setting (default: 8)")
    add("--refusal-prompts", metavar="FILE", help="prompts to count refusals on")
    add("--serve", type=shlex.split, metavar="'MODEL FLAGS'", help="start this, in place of --url")
    add_reading_options(parser, *PROMPT_READING)
    add_reference_options(parser)

    add = parser.add_argument_group("search").add_argument
    add(
        "--grid",
        action="append",
        default=[],
        metavar="'gamma=0.5,0.25 top_p=0.99'",
        help="try every combination of these request options; repeatable; replaces the default",
    )
    add("--temperatures", type=float, nargs="+", default=[], metavar="T", help="for plain sampling")
    add(
        "--min-p",
        dest="tried_min_p",
        type=float,
        default=MIN_P,
        metavar="P",
        help="for plain sampling; 0 for none (default: %(default)s)",
    )
    add(
        "--diversity",
        choices=["distinct_usable", *PAPER_PER_PROMPT],
        help=f"what to raise (default: the first with a judge, or else {Goal().diversity})",
    )
    add(
        "--max-loss",
        type=_loss,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=LOSS",
        help=f"(default: {' '.join(f'{name}={loss}' for name, loss in MAX_LOSS.items())})",
    )
    add_sampling_options(parser, seed=0, but="min_p")
    add_scoring_options(parser)
    add_server_options(parser)
    parser.set_defaults(reference_model=_REFERENCE_MODEL)
    return parser


def _loss(text: str) -> tuple[str, float]:
    name, _, number = text.partition("=")
    try:
        if name in MAX_LOSS and 0 <= float(number) < math.inf:
            return name, float(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected likelihood=0.3, or one of {', '.join(MAX_LOSS)}")
