"""The command-line form of `Scoring` and of references, and shared argument types."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from conformative import UserError
from conformative_client.commands.options import (
    TEXT_READING,
    add_reading_options,
    reading_given,
    values_given,
)
from conformative_eval.models.embedder import JINA
from conformative_eval.reading import Reading, read_set
from conformative_eval.scoring.options import Scoring


def add_scoring_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `scoring_given` reads."""
    add = parser.add_argument_group("scoring").add_argument
    add("--metrics", nargs="+", type=names, metavar="NAME", help="(default: all)")
    add("--embedder", metavar="ID", help=f"a Hugging Face encoder or folder (default: {JINA})")
    add(
        "--embedder-url",
        metavar="URL",
        help="ask this server for --embedder; key: EMBEDDER_API_KEY",
    )
    add("--embedder-window", type=int, metavar="N", help="tokens, or for a server words")
    add("--entropy-rank", type=int, metavar="K", help="of Truncated Entropy (default: 20)")
    add("--reference-model", metavar="ID", help="the language model that gives likelihood")
    add("--judge-url", metavar="URL", help="a chat server that reads the texts; key: JUDGE_API_KEY")
    add("--judge-model", metavar="NAME", help="(default: the server's own)")
    add("--quality-samples", type=int, metavar="N", help="texts of a prompt for those two models")


def scoring_given(args: argparse.Namespace) -> dict[str, Any]:
    given = values_given(args, Scoring.model_fields)
    if args.metrics:
        given["metrics"] = [name for group in args.metrics for name in group]
    return given


def add_reference_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `reference_given` reads."""
    parser.add_argument("--reference", metavar="FILE", help="human texts, for Precision and MAUVE")
    add_reading_options(parser, *TEXT_READING, prefix="reference_")


def reference_given(args: argparse.Namespace) -> Reading | None:
    try:
        given = reading_given(args, "reference_")
        return read_set(args.reference, **given) if args.reference else None
    except UserError as error:
        problem = re.sub("--(?=prompt-field|text-field|split)", "--reference-", str(error))
        raise UserError(problem) from None


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def at_least(minimum: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return number
