"""Files of a model that is named by a Hugging Face id or by a folder."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from conformative import UserError


def find_file(model: str, name: str) -> Path | None:
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).exists() else None
    try:
        return Path(hf_hub_download(model, name))
    except errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UserError(f"cannot fetch {model}: {str(error).splitlines()[0]}") from None


def require_file(model: str, name: str) -> Path:
    if path := find_file(model, name):
        return path
    raise UserError(f"cannot find {name} for {model}. Check the name and the network.")


def fingerprint(model: str) -> tuple[str, ...]:
    """Changes whenever the weights may have: a hub model's commit, or a folder's file times."""
    folder = require_file(model, "config.json").parent
    if not Path(model).is_dir():
        return model, folder.name
    files = sorted(path for path in folder.resolve().rglob("*") if path.is_file())
    return tuple(f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in files)


@lru_cache(2)  # an embedder and a reference model, which a study asks for again and again
def loaded(kind: Callable[..., Any], _fingerprint: object, *arguments: object) -> Any:
    return kind(*arguments)
