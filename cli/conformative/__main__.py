"""Finds the module behind a command and imports that one alone, so `--help` is instant."""

import argparse
import gc
import io
import sys
from importlib import import_module, metadata
from typing import NamedTuple

from conformative import UserError

# Importing torch and vLLM makes millions of lasting objects. At Python's threshold of 2,000,
# scanning them again and again takes a quarter of that time.
GC_THRESHOLD = 20_000


class Command(NamedTuple):
    module: str  # has `main(argv: list[str]) -> int`
    extra: str | None  # the optional dependencies it needs
    summary: str


COMMANDS = {
    "serve": Command("conformative_server.commands.serve", "server", "serve a model pair"),
    "doctor": Command("conformative_server.commands.doctor", "server", "check a machine and pair"),
    "plan": Command("conformative_server.commands.plan", "server", "size a pair for your GPUs"),
    "bench": Command("conformative_server.commands.bench.command", "server", "measure speed"),
    "generate": Command("conformative_client.commands.generate", None, "sample a prompt file"),
    "export": Command("conformative_client.commands.export", None, "write a run as one file"),
    "dataset": Command("conformative_eval.commands.dataset", "eval", "build the paper's corpus"),
    "score": Command("conformative_eval.commands.score", "eval", "measure diversity and quality"),
    "run": Command("conformative_eval.commands.run", "eval", "run a study and write its report"),
    "tune": Command("conformative_eval.commands.tune", "eval", "find the best setting for prompts"),
}


def main() -> int:
    gc.set_threshold(GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a prompt's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="conformative",
        description="Diverse text from instruction-tuned models.",
        epilog="commands:\n" + "\n".join(f"  {n:<10}{c.summary}" for n, c in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=metadata.version("conformative"))
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    name = parser.parse_args(sys.argv[1:2]).command
    command = COMMANDS[name]
    try:
        return import_module(command.module).main(sys.argv[2:])
    except ModuleNotFoundError as error:
        if command.extra is None:
            raise
        problem = f'{error}. In the checkout, run: pip install ".[{command.extra}]"'
    except (UserError, OSError) as error:
        problem = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"conformative {name}: {problem}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
