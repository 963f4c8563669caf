"""Run a study: generate its arms, score and compare them, and write a report.

The same command again resumes. Without --url it starts and stops the servers that it needs.
"""

import argparse
import shlex
from pathlib import Path
from typing import Any

from conformative import UserError
from conformative.processes import unwind_on_signals
from conformative_client.commands.options import (
    PROMPT_READING,
    add_reading_options,
    add_server_options,
    reading_given,
    server_from,
)
from conformative_eval.commands.options import add_scoring_options, at_least, names, scoring_given
from conformative_eval.report.study import terminal_report, write_report
from conformative_eval.scoring import check_models
from conformative_eval.study.analysis import analyse
from conformative_eval.study.arms import Arms
from conformative_eval.study.inputs import Inputs, read_inputs
from conformative_eval.study.loading import load_study, preset_names
from conformative_eval.study.servers import Servers
from conformative_eval.study.spec import Study


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="conformative run", description=__doc__, epilog=f"presets: {', '.join(preset_names())}"
    )
    add = parser.add_argument
    add("study", metavar="STUDY", help="a TOML file or a preset")
    add("--out", type=Path, required=True, metavar="DIR", help="for the samples and the report")
    add("--data", metavar="FILE", help="the prompts, or a corpus from `conformative dataset`")
    add("-n", type=int, help="samples for each row of the data (default: the study's)")
    add("--max-tokens", type=at_least(1), metavar="N", help="of a sample (default: the study's)")
    add("--arms", type=names, metavar="A,B", help="only these (default: all)")
    add("--seeds", type=int, nargs="+", metavar="SEED", help="repeat each arm with these")
    add("--only", choices=["generate", "score"], help="stop after generating, or do not generate")
    add(
        "--serve", type=shlex.split, default=[], metavar="'FLAGS'", help="for the servers it starts"
    )
    add_reading_options(parser, *PROMPT_READING)
    add_scoring_options(parser)
    add_server_options(parser)
    parser.set_defaults(url=None)
    args = parser.parse_args(argv)
    study = _study(args)
    chosen = args.arms or list(study.arms)
    if unknown := [name for name in chosen if name not in study.arms]:
        raise UserError(f'there is no arm "{unknown[0]}" (there are: {", ".join(study.arms)}).')
    if not study.data.path and not all(study.arms[name].file for name in chosen):
        raise UserError("give the prompts with --data. `conformative dataset` builds the paper's.")
    reading = study.data.model_dump(include=set(PROMPT_READING))
    inputs = read_inputs(study.data.path, **reading) if study.data.path else Inputs([], [])
    arms = Arms(study, inputs, args.out)

    unwind_on_signals()
    if args.only != "generate":
        check_models(study.scoring)
    with Servers(server_from(args), args.out) as servers:
        problems = [] if args.only == "score" else arms.generate(chosen, servers)
    if args.only != "generate" and (not problems or any(map(arms.texts, chosen))):
        results, texts = analyse(arms, chosen)
        page = write_report(results, texts, args.out)
        print(terminal_report(results), page, sep="\n")
    if problems:
        raise UserError("\n".join(problems))
    return 0


def _study(args: argparse.Namespace) -> Study:
    given: dict[str, Any] = {"scoring": scoring_given(args)}
    given["data"] = {k: v for k, v in {"path": args.data, "n": args.n}.items() if v is not None}
    given["data"] |= reading_given(args)
    if args.max_tokens:
        given["sampling"] = {"max_tokens": args.max_tokens}
    if args.seeds:
        given["seeds"] = args.seeds
    study = load_study(args.study, given)
    return study.model_copy(update={"pair": study.pair.with_flags(*args.serve)})
