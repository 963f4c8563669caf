"""Results of models, kept on disk by model and text. It holds hashes and numbers, never text."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import batched
from pathlib import Path

import numpy as np
from tqdm import tqdm

from conformative import UserError

_CHUNK = 128  # items between commits, so an interruption loses little


def cached[Item](
    model: Sequence[object],
    items: Sequence[Item],
    compute: Callable[[list[Item]], np.ndarray],
    label: str,
) -> np.ndarray:  # [num_items, width], float32
    """One row for each item, computing only those that no earlier call for `model` has."""
    keys = [hashlib.sha256(json.dumps([model, item]).encode()).digest() for item in items]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("CONFORMATIVE_CACHE") or home / "conformative") / "scores.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=60)) as db:
            db.execute("CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, value BLOB)")

            def stored(key: bytes) -> tuple[bytes] | None:
                return db.execute("SELECT value FROM rows WHERE key = ?", (key,)).fetchone()

            missing = {key: item for key, item in zip(keys, items, strict=True) if not stored(key)}
            with tqdm(total=len(missing), desc=label, disable=None if missing else True) as bar:
                for new_keys in batched(missing, _CHUNK, strict=False):
                    rows = compute([missing[key] for key in new_keys]).astype(np.float32)
                    with db:
                        pairs = zip(new_keys, map(np.ndarray.tobytes, rows), strict=True)
                        db.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?)", pairs)
                    bar.update(len(new_keys))
            content = b"".join(row[0] for key in keys if (row := stored(key)))
    except sqlite3.DatabaseError as error:
        raise UserError(f"{path}: {error}. It is only a cache, so it can be deleted.") from None
    return np.frombuffer(content, np.float32).reshape(len(keys), -1)
