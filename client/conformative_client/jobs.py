"""The requests for the samples that a run folder lacks."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple
from uuid import uuid4

from conformative.options import MAX_AVOIDED
from conformative_client.bodies import build_request, for_model, sample_seed, with_xargs
from conformative_client.conversations import Turn, transcript
from conformative_client.prompts import Prompt
from conformative_client.run import Manifest, Run

_MAX_TOGETHER = 64  # samples in one request, all of which an interruption loses
_SEED_STRIDE = 1024  # The server's spare samples count on from a request's seed.
_OPENING_CHARS = 1000  # The server compares less than this of a text.


class Job(NamedTuple):
    prompt: Prompt
    indices: Sequence[int]
    path: str
    body: dict[str, Any]

    def after(self, texts: Sequence[str]) -> dict[str, Any]:
        """The body, now that the earlier jobs of its series have brought `texts`."""
        if "avoid" not in self.body:
            return self.body
        avoided = [*self.body["avoid"], *texts][-MAX_AVOIDED:]
        return self.body | {"avoid": [text[:_OPENING_CHARS] for text in avoided]}

    def part(self, indices: Sequence[int], seed_stride: int = 1, **fields: Any) -> "Job":
        if "seed" in self.body:
            fields["seed"] = sample_seed(self.body["seed"], seed_stride * indices[0])
        return self._replace(indices=indices, body=self.body | fields)


class Jobs:
    def __init__(
        self, run: Run, manifest: Manifest, prompts: Sequence[Prompt], stored: set[tuple[str, int]]
    ) -> None:
        self._run, self._manifest, self._prompts, self._stored = run, manifest, prompts, stored
        self._name = uuid4().hex  # so that no other run shares this one's groups

    def __iter__(self) -> Iterator[list[Job]]:
        """Series of jobs to send in turn, prompt by prompt for the server's prefix cache."""
        manifest = self._manifest
        for prompt in self._prompts:
            missing = [i for i in range(manifest.n) if (prompt.id, i) not in self._stored]
            if not missing:
                continue
            path, body = build_request(prompt, manifest.settings)
            job = Job(prompt, missing, path, for_model(body, manifest.model))
            options = manifest.model.settings | with_xargs(body)  # The body beats the model name.
            if options.get("spread"):
                yield self._together(job, options)
            else:
                yield from ([job.part([index])] for index in missing)

    def _together(self, job: Job, options: dict[str, Any]) -> list[Job]:
        """The server chooses among a request's samples, and away from those that we hold."""
        key = _key(job.prompt.prompt, job.prompt.messages)
        fields = {"avoid": [*self._held[key], *options.get("avoid", ())], "return_token_ids": True}
        if self._num_rows[key] > 1 and not options.get("group"):  # such as a story's incipits
            fields["group"] = f"{self._name}/{key}"
        parts = batched(job.indices, _MAX_TOGETHER)
        return [job.part(part, _SEED_STRIDE, n=len(part), **fields) for part in parts]

    @cached_property
    def _num_rows(self) -> Counter[str]:
        return Counter(_key(prompt.prompt, prompt.messages) for prompt in self._prompts)

    @cached_property
    def _held(self) -> dict[str, list[str]]:
        held = defaultdict(list)
        for sample in self._run.samples():
            key = _key(sample.prompt, sample.columns.get("messages"))
            held[key].append(sample.continuation[:_OPENING_CHARS])
        return held


def _key(prompt: str, messages: list[Turn] | None) -> str:
    return hashlib.sha256(transcript(prompt, messages).encode()).hexdigest()
