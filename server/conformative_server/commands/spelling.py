"""Refuses a mistyped flag at once, from the flags that vLLM's parser had when it was last built."""

import argparse
import json
import os
from contextlib import suppress
from difflib import get_close_matches
from hashlib import sha256
from importlib import metadata
from itertools import takewhile
from pathlib import Path


def remember(parser: argparse.ArgumentParser) -> None:
    with suppress(OSError):
        (file := _file()).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(list(parser._option_string_actions)))


def check(ours: argparse.ArgumentParser, argv: list[str]) -> None:
    """Exit at a long flag that is neither ours nor vLLM's. Any doubt is left to the real parser."""
    try:
        known = [*ours._option_string_actions, *json.loads(_file().read_bytes())]
    except (OSError, ValueError):
        return
    for arg in takewhile("--".__ne__, argv):
        # vLLM takes underscores for dashes, --flag.key for a JSON field, and a flag's beginning.
        flag = arg.partition("=")[0].partition(".")[0].replace("_", "-")
        if flag.startswith("--") and " " not in flag and not any(k.startswith(flag) for k in known):
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(flag, known, 1))
            ours.error(f"there is no flag {flag}.{hint}")


def _file() -> Path:
    """One for each vLLM and set of plugins, since a plugin can add flags."""
    plugins = (point for point in metadata.entry_points() if point.group.startswith("vllm."))
    versions = sorted(f"{p.value} {p.dist and p.dist.version}" for p in plugins)
    key = f"{metadata.version('vllm')} {versions} {os.environ.get('VLLM_PLUGINS')}"
    root = Path(os.environ.get("VLLM_CACHE_ROOT") or "~/.cache/vllm").expanduser()
    return root / "conformative" / f"flags-{sha256(key.encode()).hexdigest()[:16]}.json"
