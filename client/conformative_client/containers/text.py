"""A file's bytes as text, whatever its compression and encoding."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import IO, Any

from conformative import UserError
from conformative_client.notices import notify

COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}

_UNICODE = ("utf-8", "utf-8-sig", "utf-16")
# Unless told otherwise, Excel saves in the code page of its Windows. Only one for Latin letters is
# listed, since a few accents cannot tell those apart.
_CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030", "cp949", "big5hkscs")
_TELLING_LINES = 500


def file_type(path: Path) -> str:
    """The extension, under any for compression."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSED else suffix


def json_encoding(path: Path) -> str:
    with open_file(path) as file:
        return json.detect_encoding(file.read(4))


def sheet_encoding(path: Path) -> str:
    with open_file(path) as file:
        telling = b"".join(islice((line for line in file if not line.isascii()), _TELLING_LINES))
    if not telling:
        return "utf-8"
    from chardet import detect

    encoding = detect(telling, include_encodings=_UNICODE + _CODE_PAGES)["encoding"] or "utf-8"
    if not encoding.lower().startswith("utf"):
        example = telling.decode(encoding, "replace").splitlines()[0][:80]
        notify(f"{path}: read as {encoding}: {example!r}. If that is wrong, save it as UTF-8.")
    return encoding


@contextmanager
def open_file(path: Path, encoding: str | None = None) -> Iterator[IO[Any]]:
    """Bytes, or text with its own line ends. Damage that shows while reading is a `UserError`."""
    options = {"mode": "rt", "encoding": encoding, "newline": ""} if encoding else {"mode": "rb"}
    try:
        with import_module(COMPRESSED.get(path.suffix.lower(), "io")).open(path, **options) as file:
            yield file
    except UnicodeError:
        raise UserError(f"{path}: its encoding is unknown or mixed. Save it as UTF-8.") from None
    except UserError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        raise UserError(f"{path}: cannot be read ({error}).") from error
