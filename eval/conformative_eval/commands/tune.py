"""Find the most diverse setting for your prompts, within a stated loss of quality.

It tries mixtures and plain sampling on two thirds of the prompts, and confirms the best of each on
the rest. The same command again resumes.
"""

import argparse
import math
import shlex
from contextlib import suppress
from pathlib import Path

from conformative import UserError
from conformative.processes import unwind_on_signals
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
from conformative_eval.scoring import check_models
from conformative_eval.scoring.catalogue import JUDGED, PAPER_PER_PROMPT
from conformative_eval.scoring.options import Scoring
from conformative_eval.study.goal import MAX_LOSS, Goal
from conformative_eval.study.inputs import read_inputs
from conformative_eval.study.servers import Servers
from conformative_eval.study.spec import Study
from conformative_eval.tuning.grid import BASELINE, MIN_P, arms_to_try, default_grids, parse_grid
from conformative_eval.tuning.report import terminal_summary, write_tuning
from conformative_eval.tuning.stages import tune

_DIVERSITY = "vendi_embedding"
_REFERENCE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DESCRIPTION = (
    "“instruct” is the instruct model alone, with your settings. A gamma below 1 mixes in its base "
    "model, and spread draws spare samples and keeps those that differ most."
)


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    study, goal = _study(args)
    inputs = read_inputs(args.prompts, **reading_given(args))
    if reference := reference_given(args):
        inputs = inputs._replace(stories=reference.texts)
        for note in reference.notes:
            notify(f"{args.reference}: {note}")
    to_refuse = None
    if args.refusal_prompts:
        to_refuse = read_inputs(args.refusal_prompts, last_reply=args.last_reply)
    if args.serve:
        args.url = None

    unwind_on_signals()
    check_models(study.scoring)
    with Servers(server_from(args), args.out) as servers:
        tuning, texts = tune(study, goal, inputs, to_refuse, args.out, servers)
    page = write_tuning(tuning, texts, args.out)
    print(terminal_summary(tuning), page, sep="\n")
    return 0


def _study(args: argparse.Namespace) -> tuple[Study, Goal]:
    settings, scoring = settings_from(args), Scoring.parse(scoring_given(args), "options")
    if settings.temperature == 0:
        raise UserError("at temperature 0 every sample is the same, so there is nothing to tune.")
    if args.diversity in JUDGED and not scoring.judge_url:
        raise UserError(f"--diversity {args.diversity} needs --judge-url.")
    diversity = args.diversity or ("distinct_usable" if scoring.judge_url else _DIVERSITY)
    wanted = ("vendi_ngram", diversity, "near_duplicates", *MAX_LOSS, "length")
    metrics = [metric for metric in wanted if metric not in JUDGED or scoring.judge_url]
    grids = [parse_grid(text) for text in args.grid] or default_grids(settings)
    table = {
        "title": "Tuning",
        "description": _DESCRIPTION,
        "seeds": [settings.seed],
        "match_length": False,
        "data": {"n": args.n},
        "pair": {"instruct": args.serve[0], "serve": args.serve[1:]} if args.serve else {},
        "sampling": settings.model_dump(exclude={"seed", "gamma"}),
        "arms": arms_to_try(settings, grids, args.temperatures, args.tried_min_p),
        "scoring": scoring.of(*metrics, *scoring.metrics),
    }
    goal = Goal(BASELINE, diversity, MAX_LOSS | dict(args.max_loss))
    return Study.parse(table, "the settings to try"), goal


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
        help=f"what to raise (default: the first with a judge, or else {_DIVERSITY})",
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
    with suppress(ValueError):
        if name in MAX_LOSS and 0 <= float(number) < math.inf:
            return name, float(number)
    raise argparse.ArgumentTypeError(f"expected likelihood=0.3, or one of {', '.join(MAX_LOSS)}")
