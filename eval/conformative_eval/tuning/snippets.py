"""An arm's settings as they were sent, in forms to paste."""

import json
import shlex
from typing import Any

from conformative_client.commands.options import flag_of
from conformative_client.settings import OPTIONS

_TUNED = ("model", "gamma", "temperature", "top_p", *OPTIONS)


def body_of(sent: dict[str, Any]) -> dict[str, Any]:
    return {name: sent[name] for name in _TUNED if name in sent} | sent["extra_body"]


def flags_of(sent: dict[str, Any]) -> str:
    words = []
    for name in (name for name in _TUNED if name in sent):
        if isinstance(value := sent[name], bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            for item in map(str, value if isinstance(value, list) else [value]):
                words += [f"{flag_of(name)}={item}"] if item[:1] == "-" else [flag_of(name), item]
    if sent["extra_body"]:
        words += ["--extra-body", json.dumps(sent["extra_body"])]
    return shlex.join(words)
