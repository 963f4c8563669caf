"""Which samples to write, and in what order. Their texts stay on disk."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic_core import from_json

from conformative import UserError
from conformative_client.bodies import conversation
from conformative_client.conversations import Turn, transcript
from conformative_client.endings import Ending, ending_of
from conformative_client.prompts import Prompt
from conformative_client.run import SAMPLES, Run, Sample, id_order
from conformative_client.settings import Settings

Row = dict[str, Any]

_BUFFER_BYTES = 4096  # Lines are read out of order, so most of a larger buffer would be wasted.


class _Place(NamedTuple):
    order: str
    sample_index: int
    run_number: int
    offset: int
    is_cut_off: bool
    digest: int  # the same for duplicates


class Selection:
    def __init__(self, runs: Sequence[Run], drop_duplicates: bool, drop_cut_off: bool) -> None:
        self._runs, manifests = runs, [run.manifest for run in runs]
        self.settings = manifests[0].settings
        self.columns = dict.fromkeys(Sample.model_fields)
        self.notes: list[str] = []
        places = self._survey(drop_duplicates)

        expected = sum(m.num_prompts * m.n for m in manifests)
        if missing := expected - sum(p.sample_index < manifests[p.run_number].n for p in places):
            self.notes.append(f"Unfinished: {missing} of {expected} samples are missing.")
        if len(runs) < (total := manifests[0].shard.total):
            self.notes.append(f"This is {len(runs)} of the job's {total} shards.")

        self._places = places
        if drop_cut_off:  # first, so that a whole reply is not dropped for a cut-off twin
            self._keep([place for place in places if not place.is_cut_off], "cut-off replies")
        if drop_duplicates:
            first: dict[int, _Place] = {}
            for place in self._places:
                first.setdefault(place.digest, place)
            self._keep(list(first.values()), "duplicates")

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Row]:
        with ExitStack() as stack:
            files = {}
            for place in self._places:
                if (number := place.run_number) not in files:
                    path = self._runs[number].path / SAMPLES
                    files[number] = stack.enter_context(path.open("rb", _BUFFER_BYTES))
                files[number].seek(place.offset)
                yield from_json(files[number].readline())

    def _keep(self, places: list[_Place], dropped: str) -> None:
        self.notes.append(f"Dropped {dropped}: {len(self._places) - len(places)}.")
        self._places = places

    def _survey(self, with_digests: bool) -> list[_Place]:
        places = []
        for number, run in enumerate(self._runs):
            for offset, sample in run.located_samples():
                order = id_order(sample.prompt_id)
                is_cut_off = ending_of(sample.finish_reason) is Ending.CUT_OFF
                digest = _digest(sample, self.settings) if with_digests else 0
                places.append(_Place(order, sample.index, number, offset, is_cut_off, digest))
                self.columns |= dict.fromkeys(sample.columns)
        places.sort()
        for first, second in pairwise(places):
            if first[:2] == second[:2]:
                one, other = (self._runs[place.run_number].path for place in (first, second))
                prompt_id = first.order.partition("\0")[2]
                raise UserError(
                    f"{one} and {other} both hold sample {first.sample_index} of prompt "
                    f"{prompt_id}. Name each shard once."
                )
        return places


def asked(row: Row, settings: Settings) -> list[Turn]:
    """The turns that a sample answers, as they were sent."""
    columns = row | {name: row[f"input_{name}"] for name in _prefixed(tuple(row))}
    prompt = Prompt(row["prompt"], row["prompt_id"], messages=row.get("messages"), columns=columns)
    return conversation(prompt, settings)


@lru_cache
def _prefixed(stored: tuple[str, ...]) -> list[str]:
    """The columns that were stored under a prefix, since a sample has a field of their name."""
    names = (name.removeprefix("input_") for name in stored if name.startswith("input_"))
    return [name for name in names if name.casefold() in Sample.model_fields]


def _digest(sample: Sample, settings: Settings) -> int:
    """Of the conversation and its reply. White space makes no difference."""
    row = vars(sample) | sample.columns
    reply = {"role": "assistant", "content": sample.text, "tool_calls": row.get("tool_calls")}
    words = transcript("", [*asked(row, settings), reply]).encode().split()
    return int.from_bytes(hashlib.blake2b(b" ".join(words), digest_size=12).digest())
