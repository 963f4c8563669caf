"""The command-line form of `Settings` and `Server`, for any command that generates."""

import argparse
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

from conformative.options import Options
from conformative_client.prompts import LastReply
from conformative_client.settings import OPTIONS, Server, Settings
from conformative_client.values import json_or_text

_DEFAULT_WAIT_S = 900.0
_READING = {
    "prompt_field": "the column with the prompts",
    "text_field": "the column with the texts",
    "last_reply": "for a chat that ends with the assistant's turn: answer again, or go on from it",
    "split": "of a data set (default: train), or a workbook's sheet",
}

PROMPT_READING = ("prompt_field", "last_reply", "split")
TEXT_READING = ("prompt_field", "text_field", "split")
SOURCES = (
    "a .jsonl, .json, .csv, .tsv or .txt file, compressed or not; a .parquet or .xlsx file; or a "
    "Hugging Face data set, as OWNER/NAME or OWNER/NAME:SUBSET"
)


def add_reading_options(parser: argparse.ArgumentParser, *names: str, prefix: str = "") -> None:
    """Add those options of a reader that `names` gives, which `reading_given` then reads."""
    add = parser.add_argument_group(f"reading {prefix}".rstrip("_ ")).add_argument
    for name in names:
        choices = get_args(LastReply) if name == "last_reply" else None
        metavar = None if choices else "NAME"
        add(flag_of(prefix + name), choices=choices, metavar=metavar, help=_READING[name])


def reading_given(args: argparse.Namespace, prefix: str = "") -> dict[str, Any]:
    return {name: value for name in _READING if (value := getattr(args, prefix + name, None))}


def add_sampling_options(
    parser: argparse.ArgumentParser, seed: int | None = None, but: str = ""
) -> None:
    """Add the options that `settings_from` reads, `but` one whose flag the command has taken."""
    add = parser.add_argument_group("sampling (fixed for a run folder)").add_argument
    add("--model", metavar="NAME", help="a name that the server lists (default: its own)")
    add("--format", choices=["chat", "completion"], help="(default: %(default)s)")
    add(
        "--template",
        metavar="TEXT",
        type=_with_line_breaks,
        help=r'"paper", or text with {prompt}, any {column} and \n (default: %(default)s)',
    )
    add("--system", metavar="TEXT", help="a system prompt")
    add("--gamma", type=float, help="weight of the instruct model, 0 to 1 (default: the server's)")
    add("--temperature", type=float, metavar="T", help="(default: %(default)s)")
    add("--top-p", type=float, metavar="P", help="(default: %(default)s)")
    add("--max-tokens", type=int, metavar="N", help="for each sample (default: %(default)s)")
    default = "drawn for a new folder" if seed is None else seed
    add("--seed", type=int, help=f"the source of each sample's own seed (default: {default})")
    for name in (name for name in OPTIONS if name != but):
        ours = Options.model_fields.get(name)
        add(flag_of(name), help=ours.description if ours else "as in vLLM", **_form(name))
    add("--extra-body", type=_json_object, metavar="JSON", help="other request fields")
    parser.set_defaults(**Settings(seed=seed).model_dump())


def add_server_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `server_from` reads."""
    add = parser.add_argument_group("server").add_argument
    add("--url", help="any OpenAI-compatible server (default: %(default)s)")
    add("--api-key-env", metavar="NAME", help="the variable with the key (default: %(default)s)")
    add("--concurrency", type=int, metavar="N", help="most in flight (default: %(default)s)")
    add("--retries", type=int, metavar="N", help="for each sample (default: %(default)s)")
    for name, purpose in [("backoff", "the first pause"), ("timeout", "for one reply")]:
        text = f"{purpose} (default: %(default)g)"
        add(f"--{name}", dest=f"{name}_s", type=float, metavar="SECONDS", help=text)
    add(
        "--wait",
        dest="wait_s",
        type=float,
        nargs="?",
        const=_DEFAULT_WAIT_S,
        metavar="SECONDS",
        help="wait for a server that is still starting (with no number: %(const)g)",
    )
    parser.set_defaults(**Server().model_dump())


def settings_from(args: argparse.Namespace) -> Settings:
    return Settings(**values_given(args, Settings.model_fields))


def server_from(args: argparse.Namespace) -> Server:
    return Server(**values_given(args, Server.model_fields))


def values_given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _form(name: str) -> dict[str, Any]:
    """How argparse takes an option, going by its type."""
    kind, *_ = get_args(Settings.model_fields[name].annotation)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) is list:
        return {"action": "append", "type": _with_line_breaks, "metavar": "TEXT"}
    return {"type": kind, "metavar": "TEXT" if kind is str else "N"}


def _with_line_breaks(text: str) -> str:
    return text.replace(r"\n", "\n")


def _json_object(text: str) -> dict[str, Any]:
    value = json_or_text(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""expected a JSON object, like '{"top_k": 40}'""")
    return value
