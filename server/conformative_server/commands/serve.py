"""`conformative serve`: `vllm serve` with a pair, safe defaults and one-line errors."""

import argparse
import errno
import gc
import json
import os
from typing import Any

from pydantic import ValidationError

from conformative import UserError
from conformative.options import Options
from conformative.validation import describe
from conformative_server import environment
from conformative_server.commands import failures, spelling
from conformative_server.commands.flags import add_base_flags
from conformative_server.pair.compatibility import check_checkpoints
from conformative_server.pair.config import DEFAULT_INSTRUCT, PairConfig
from conformative_server.pair.families import read_pair

PROGRAM = "conformative serve"
USAGE = f"{PROGRAM} [INSTRUCT] [options] [flags of vllm serve]"
MAX_PORT = 65535
VLLM_DEFAULTS = {
    "model": DEFAULT_INSTRUCT,
    "host": "127.0.0.1",
    "shutdown_timeout": 120,
    "enable_offline_docs": True,  # or /docs loads its scripts from another host
    "disable_access_log_for_endpoints": "/health,/ping,/metrics",
}


def main(argv: list[str]) -> int:
    # Help and mistyped flags are answered without importing vLLM, which takes seconds.
    description = f"Serve INSTRUCT (default: {DEFAULT_INSTRUCT}) mixed with its base model."
    epilog = "--help=all lists vLLM's flags too. Set an API key in VLLM_API_KEY."
    ours = add_flags(argparse.ArgumentParser(PROGRAM, USAGE, description, epilog))
    if {"-h", "--help"} & set(argv):
        ours.print_help()
        return 0
    spelling.check(ours, argv)

    device = environment.prepare()
    # The Rust front end has no options. Ruling it out also saves reading both configurations twice.
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0"
    args = parse(argv)
    pair = configure(args)
    check_address(args)
    check_checkpoints(args.model, pair, vars(args))
    base = f"the base {pair.base}" if pair.has_base else "no base"
    print(f"Serving {args.model} with {base} on {device}.", flush=True)
    try:
        return run(args)
    except ValidationError as error:
        raise UserError(describe(error)) from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:  # Another server took it while this one started.
            raise address_error(args, error) from None
        raise


def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("Conformative", "The pair and what callers may ask")
    add_base_flags(group)
    add, options = group.add_argument, ", ".join(Options.model_fields)
    gamma, top_p = Options().gamma, PairConfig.model_fields["top_p"].default
    add("--gamma", type=float, help=f"the instruct's weight if a request names none ({gamma})")
    add("--defaults", type=json_object, metavar="JSON", help=f"defaults for any option: {options}")
    add("--default-top-p", dest="top_p", type=float, help=f"if a request cuts nothing ({top_p})")
    implies = """a model name that implies options, such as wild='{"gamma": 0.3}'; repeatable"""
    add("--alias", type=alias, action="append", default=[], metavar="NAME=JSON", help=implies)
    add("--min-gamma", type=float, metavar="GAMMA", help="refuse requests below this gamma")
    add("--allow-no-key", action="store_true", help="listen beyond loopback without an API key")
    return parser


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError
    return value


def alias(text: str) -> tuple[str, dict[str, Any]]:
    name, _, options = text.partition("=")
    if not name:
        raise ValueError
    return name, json_object(options)


def parse(argv: list[str]) -> argparse.Namespace:
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog=PROGRAM, usage=USAGE)
    add_flags(parser)
    make_arg_parser(parser)
    spelling.remember(parser)
    parser.set_defaults(**VLLM_DEFAULTS)
    args = parser.parse_args(argv)
    args.model = args.model_tag or args.model
    return args


def configure(args: argparse.Namespace) -> PairConfig:
    """Turn our flags into vLLM's, in place. Raises `UserError` before anything is loaded."""
    from conformative_server.api import access, limits, names

    settings = args.hf_overrides.get("conformative", {})
    defaults = settings.get("defaults", {}) if args.defaults is None else args.defaults
    args.defaults = defaults | ({} if args.gamma is None else {"gamma": args.gamma})
    args.aliases = settings.get("aliases", {}) | dict(args.alias)
    pair = read_pair(args.model, vars(args), **settings)
    args.hf_overrides = args.hf_overrides | pair.hf_overrides()

    if args.grpc or args.grpc_port is not None:
        raise UserError("vLLM's gRPC servers carry neither a pair's options nor its access checks.")
    if args.allow_no_key:
        os.environ[access.NO_KEY_VARIABLE] = "1"
    access.api_keys(args)
    limits.max_body_mb()
    names.extra_names(args.served_model_name or [args.model], pair)
    return pair


def check_address(args: argparse.Namespace) -> None:
    """Raise `UserError` if vLLM could not bind the server's socket."""
    from vllm.entrypoints.cli.serve import starts_headless
    from vllm.entrypoints.launchers.launcher import create_server_socket

    for name, port in vars(args).items():
        if name.rpartition("_")[2] == "port" and not 0 <= (port or 0) <= MAX_PORT:
            raise UserError(f"--{name.replace('_', '-')} must be 0 to {MAX_PORT}, not {port}.")
    if not (args.uds or starts_headless(args)):
        try:
            create_server_socket((args.host or "", args.port), reuse_port=False).close()
        except OSError as error:
            raise address_error(args, error) from None


def address_error(args: argparse.Namespace, error: OSError) -> UserError:
    if error.errno == errno.EADDRINUSE:
        return UserError(f"Port {args.port} is in use. Choose another with --port.")
    return UserError(f"Cannot listen on --host {args.host} --port {args.port}: {error.strerror}.")


def run(args: argparse.Namespace) -> int:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args
    from vllm.platforms import current_platform

    from conformative_server.api.lifecycle import engine_died

    if current_platform.is_cpu():
        # vLLM imports itself afresh for the engine, only to keep CUDA out of this process.
        # Guarded by test_a_first_start_imports_vllm_once.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    cli_env_setup()
    configure_logging_from_args(args)
    command = ServeSubcommand()
    command.validate(args)
    gc.freeze()  # What was imported stays, so vLLM's collections need not scan it.
    with failures.explained(current_platform.is_cpu()):
        command.cmd(args)
    if engine_died.is_set():
        raise UserError("The engine died. Its last messages are above.")
    return 0
