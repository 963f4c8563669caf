"""Prompts and stories, one pair at a time, from each form that the corpus comes in."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from conformative import UserError
from conformative_eval.answers import AnswerReader

_Pairs = Iterator[tuple[str, str]]
_FAIRSEQ = (".wp_source", ".wp_target")


def read_pairs(
    source: str,
    split: str | None = None,
    prompt_field: str = "prompt",
    text_field: str | None = None,
) -> _Pairs:
    """`split` chooses within a data set, an archive or a folder. A missing story is empty."""
    path = Path(source)
    stem = "valid" if split == "validation" else split or "train"
    try:
        if any(path.glob("*.wp_source")):
            yield from _fairseq(path / f"{stem}.wp_source")
        elif path.suffix in _FAIRSEQ:
            yield from _fairseq(path)
        elif path.name.endswith((".tar", ".tar.gz", ".tgz")):
            yield from _archive(path, stem)
        else:
            reader = AnswerReader(prompt_field, text_field, own=("story", "text"))
            for _, text, fault in reader.read(source, "validation" if split == "valid" else split):
                yield text.prompt if text.has_prompt else "", "" if fault else text.text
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
