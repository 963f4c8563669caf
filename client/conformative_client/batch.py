"""Works through the samples that a run folder lacks, storing each as it arrives."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial

from conformative_client.endpoint import Endpoint
from conformative_client.jobs import Job, Jobs
from conformative_client.progress import Progress
from conformative_client.prompts import Prompt
from conformative_client.replies import Completion, Fatal, Rejected, parse_completions
from conformative_client.run import FAILURES, Failure, IncompleteRun, Manifest, Run, Sample
from conformative_client.sender import Sender
from conformative_client.writer import Log, open_logs

_MAX_FAILING_STREAK = 50  # prompts


class Batch:
    """One pass over a locked run folder."""

    def __init__(
        self, run: Run, manifest: Manifest, endpoint: Endpoint, progress: Progress
    ) -> None:
        self._run, self._manifest, self._progress = run, manifest, progress
        self._endpoint, self._concurrency = endpoint, endpoint.server.concurrency
        self._sender = Sender(endpoint, manifest.model, progress.retrying)
        self._failed_before: set[str] = set()
        self._failing_streak: set[str] = set()
        self._ignored: set[str] = set()
        self._last_failure = ""

    async def complete(self, prompts: Sequence[Prompt]) -> None:
        """Return once every prompt has its samples, or raise `IncompleteRun`."""
        n = self._manifest.n
        total = len(prompts) * n
        with open_logs(self._run, self._manifest) as logs:
            held = {(s.prompt_id, s.index) for s in self._run.samples()}
            stored = {(prompt_id, index) for prompt_id, index in held if index < n}
            if num_beyond := len(held) - len(stored):
                self._progress.notify(f"the folder holds {num_beyond} samples more, and keeps them")
            del held
            self._failed_before = {failure.prompt_id for failure in self._run.failures()}
            jobs = iter(Jobs(self._run, self._manifest, prompts, stored))
            self._progress.start(len(stored), total, self._concurrency)
            cause = None
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(self._concurrency, total - len(stored))):
                        workers.create_task(self._work(jobs, *logs))
            except* Fatal as errors:
                cause = f"Stopped: {errors.exceptions[0]}"
            except* OSError as errors:
                cause = f"Stopped: cannot write ({errors.exceptions[0]})"
            finally:
                self._progress.close()
        if missing := total - self._progress.done:
            cause = cause or f"{FAILURES} lists why; the last was {self._last_failure}"
            raise IncompleteRun(
                f"{self._run.path}: {missing} of {total} samples are missing. {cause}. "
                "Run the same command again to fetch only those.",
                self._run,
            )

    async def _work(self, jobs: Iterator[list[Job]], samples: Log, failures: Log) -> None:
        async with self._endpoint.connect() as client:
            for series in jobs:
                texts: list[str] = []
                for job in series:
                    results: Sequence[Completion | Exception]
                    parse = partial(parse_completions, n=len(job.indices))
                    try:
                        results = await self._sender.send(client, job.path, job.after(texts), parse)
                    except (Rejected, Fatal) as error:
                        results = [error] * len(job.indices)
                    self._store(job, results, samples, failures)
                    texts += (result.text for result in results if isinstance(result, Completion))

    def _store(
        self, job: Job, results: Sequence[Completion | Exception], samples: Log, failures: Log
    ) -> None:
        for index, result in zip(job.indices, results, strict=True):
            if isinstance(result, Completion):
                samples.append(_sample(job, index, result))
                self._note_sample(result)
            else:
                failures.append(Failure(prompt_id=job.prompt.id, index=index, error=str(result)))
                if isinstance(result, Fatal):
                    raise result
                self._note_failure(job.prompt.id, str(result))

    def _note_sample(self, completion: Completion) -> None:
        self._failing_streak.clear()
        for field in set(completion.ignored) - self._ignored:
            self._ignored.add(field)
            self._progress.notify(f'the server ignores "{field}"')
        self._progress.sampled(completion.completion_tokens or 0)

    def _note_failure(self, prompt_id: str, problem: str) -> None:
        self._progress.failed(prompt_id, problem)
        self._last_failure = f"prompt {prompt_id}: {problem}"
        # Known failures do not count, or a stretch of bad prompts would stop every run at itself.
        if prompt_id not in self._failed_before:
            self._failing_streak.add(prompt_id)
        if len(self._failing_streak) >= max(_MAX_FAILING_STREAK, 2 * self._concurrency):
            raise Fatal(f"{len(self._failing_streak)} prompts in a row failed, with {problem}")


def _sample(job: Job, index: int, completion: Completion) -> Sample:
    prompt = job.prompt
    fields = {
        "prompt_id": prompt.id,
        "index": index,
        "prompt": prompt.prompt,
        "incipit": prompt.incipit,
        "text": prompt.incipit + completion.text,
        "reasoning": completion.reasoning,
        "finish_reason": completion.finish_reason,
        "prompt_tokens": completion.prompt_tokens,
        "completion_tokens": completion.completion_tokens,
        "seed": job.body.get("seed"),
        **completion.extras,
    }
    inputs = {"messages": prompt.messages, "base_prompt": prompt.base_prompt}
    fields |= {name: value for name, value in inputs.items() if value}
    for name, value in prompt.own_columns().items():
        # In any letter case, since that is how tables are read back.
        while name.casefold() in fields or name in fields:
            name = f"input_{name}"
        fields[name] = value
    return Sample.model_validate(fields)
