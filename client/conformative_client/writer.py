"""Exclusive writing to a run folder, such that no crash can damage what is already there."""

import mmap
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel

from conformative import UserError
from conformative_client.run import FAILURES, MANIFEST, SAMPLES, Manifest, Run


class Log:
    """A JSONL file that only ever gains whole lines."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        self._size = 0
        if path.stat().st_size:
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                self._size = content.rfind(b"\n") + 1
        self._file.truncate(self._size)  # drops a line that a kill cut short

    def append(self, item: BaseModel) -> None:
        line = item.model_dump_json().encode() + b"\n"
        written = 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
        except OSError:
            # Space may come free, and the next line must not land on half of this one.
            self._file.truncate(self._size)
            raise
        self._size += len(line)

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())


def lock(run: Run) -> AbstractContextManager[object]:
    """Be the folder's one writer. The kernel holds the lock, so it dies with the process."""
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(run.path / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"{run.path}: another run is writing here. Wait for it, or use another folder."
        ) from None


@contextmanager
def open_logs(run: Run, manifest: Manifest) -> Iterator[tuple[Log, Log]]:
    """Start or resume a locked folder under `manifest`; yields its samples and its failures."""
    _adopt(run, manifest)
    with closing(Log(run.path / SAMPLES)) as samples, closing(Log(run.path / FAILURES)) as failures:
        yield samples, failures


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft file that takes the place of `path` only once it is whole and on disk."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _adopt(run: Run, manifest: Manifest) -> None:
    if not run.is_begun:
        for name in (SAMPLES, FAILURES):
            if (run.path / name).exists():
                raise UserError(f"{run.path}: has {name} but no {MANIFEST}. Use another folder.")
    elif (stored := run.manifest) == manifest:
        return
    else:
        differences = stored.differences(manifest)
        if stored.shard != manifest.shard:
            differences.append(f"shard was {stored.shard}, now {manifest.shard}")
        if differences and any(run.samples()):
            raise UserError(
                f"{run.path}: cannot resume, because {'; '.join(differences)}. "
                "Change that back, or use another folder."
            )
        if differences:  # a first try that gave nothing should not tie the folder to its mistake
            (run.path / FAILURES).unlink(missing_ok=True)
    with replacing(run.path / MANIFEST) as draft:
        draft.write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
