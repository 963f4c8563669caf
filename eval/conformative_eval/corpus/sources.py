"""Prompts and stories, one pair at a time, from each form that the corpus comes in."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from conformative import UserError
from conformative_client import read_records
from conformative_eval.texts import text_field

_Pairs = Iterator[tuple[str, str]]
_FAIRSEQ = (".wp_source", ".wp_target")


def read_pairs(source: str, split: str = "train") -> _Pairs:
    """`split` chooses within a data set, an archive or a folder."""
    path = Path(source)
    stem = "valid" if split == "validation" else split
    try:
        if path.is_dir():
            yield from _fairseq(path / f"{stem}.wp_source")
        elif path.suffix in _FAIRSEQ:
            yield from _fairseq(path)
        elif path.name.endswith((".tar", ".tar.gz", ".tgz")):
            yield from _archive(path, stem)
        elif path.exists() or path.suffix[1:].isalpha() or source.count("/") != 1:
            for record in read_records(path, ("story", "text"), ("prompt",)):
                yield text_field(record, "prompt"), text_field(record, "story", "text")
        else:
            yield from _hub(source, "validation" if split == "valid" else split)
    except UnicodeDecodeError:
        raise UserError(f"{source}: this is not UTF-8 text. Save it as UTF-8.") from None
    except tarfile.TarError, EOFError:
        raise UserError(f"{source}: the archive is damaged. Download it again.") from None


def _fairseq(path: Path) -> _Pairs:
    source, target = (path.with_suffix(suffix) for suffix in _FAIRSEQ)
    with source.open("rb") as prompts, target.open("rb") as stories:
        yield from _aligned(path, prompts, stories)


def _archive(path: Path, stem: str) -> _Pairs:
    with tarfile.open(path) as archive:

        def member(suffix: str) -> Iterable[bytes]:
            for entry in archive:
                if Path(entry.name).name == stem + suffix and (file := archive.extractfile(entry)):
                    return file
            raise UserError(f"{path}: the archive has no {stem}{suffix}. Check --split.")

        # Reading two members of one gzip stream in turn would unpack it again at every line.
        prompts = io.BytesIO(b"".join(member(".wp_source")))
        yield from _aligned(path, prompts, member(".wp_target"))


def _aligned(path: Path, prompts: Iterable[bytes], stories: Iterable[bytes]) -> _Pairs:
    for line, (prompt, story) in enumerate(zip_longest(prompts, stories), 1):
        if prompt is not None and story is not None:
            yield prompt.decode("utf-8-sig"), story.decode("utf-8-sig")
        elif (prompt or story).strip():
            raise UserError(f"{path}: only one of .wp_source and .wp_target has a line {line}.")


def _hub(name: str, split: str) -> _Pairs:
    from datasets import load_dataset

    try:
        for row in load_dataset(name, split=split, streaming=True):
            if not {"prompt", "story"} <= row.keys():
                raise UserError(f'{name}: no "prompt" and "story" (found: {", ".join(row)}).')
            yield row["prompt"] or "", row["story"] or ""
    except (OSError, ValueError) as error:
        raise UserError(f"{name} is neither a file nor a data set within reach: {error}") from None
