"""The command-line form of `Settings` and `Server`, for any command that generates."""

import argparse
import json
from typing import Any

from pydantic import BaseModel

from conformative_client.settings import Server, Settings

_DEFAULT_WAIT_S = 900.0


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `settings_from` reads."""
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
    add("--seed", type=int, help="the source of each sample's own seed (default: %(default)s)")
    add("--extra-body", type=_json_object, metavar="JSON", help="other request fields")
    parser.set_defaults(**Settings().model_dump())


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
    return _collect(Settings, args)


def server_from(args: argparse.Namespace) -> Server:
    return _collect(Server, args)


def _collect[Options: BaseModel](kind: type[Options], args: argparse.Namespace) -> Options:
    values = {name: getattr(args, name) for name in kind.model_fields}
    return kind(**{name: value for name, value in values.items() if value is not None})


def _with_line_breaks(text: str) -> str:
    return text.replace(r"\n", "\n")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""expected a JSON object, like '{"top_k": 40}'""")
    return value
