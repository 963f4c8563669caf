"""One set of texts under a design, with the features that its metrics share."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property

import numpy as np

from conformative_eval.metrics import Undefined
from conformative_eval.metrics.coverage import start_mauve
from conformative_eval.metrics.diversity import (
    ENTROPY_RANK,
    count_near_duplicates,
    ngram_kernel,
    vendi_in_place,
)
from conformative_eval.metrics.ngrams import word_ids
from conformative_eval.models.embedder import Embedder
from conformative_eval.models.judge import MAX_READ_TOGETHER, Judge
from conformative_eval.scoring.design import Design, by_prompt, subsample, written
from conformative_eval.scoring.options import Scoring
from conformative_eval.scoring.results import Measure
from conformative_eval.texts import Text, prompt_key

CORPUS_SAMPLE = 1000  # texts, for the metrics of a whole set
COVERAGE_SAMPLE = 5000  # of each side, as MAUVE's authors used; the cost is quadratic


class Context:
    """What all the sets of one comparison share."""

    def __init__(self, design: Design, options: Scoring, reference: Sequence[Text]) -> None:
        self.design, self.options = design, options
        self.embed = Embedder(options.embedder, options.embedder_url, options.embedder_window)
        self.reference = subsample(reference, min(design.pool_size, COVERAGE_SAMPLE))
        size = design.group_size
        self.entropy_rank = options.entropy_rank or (
            ENTROPY_RANK if size > ENTROPY_RANK else size // 2
        )

    @cached_property
    def judge(self) -> Judge:
        if not self.options.judge_url:
            raise Undefined("no judge is named")
        return Judge(self.options.judge_url, self.options.judge_model)

    @cached_property
    def reference_vectors(self) -> np.ndarray:
        if not self.reference:
            raise Undefined("there are no human references")
        return self.embed([text.text for text in self.reference])


class Subject:
    def __init__(self, texts: Sequence[Text], context: Context) -> None:
        self.context = context
        shared = set(context.design.prompts)
        self.with_empty = [text for text in texts if prompt_key(text.prompt) in shared]
        self.texts = written(self.with_empty)
        self.rows = by_prompt(self.texts)
        self.corpus_rows = self.draw(min(context.design.pool_size, CORPUS_SAMPLE))

    @cached_property
    def words(self) -> list[np.ndarray]:
        return word_ids(text.text for text in self.texts)

    @cached_property
    def wording(self) -> dict[str, Measure]:
        """The metrics of a group's n-gram kernel, taken together since it is too large to keep."""
        takes: dict[str, Callable[[np.ndarray, list[str]], float]] = {
            "near_duplicates": count_near_duplicates,
            "vendi_ngram": lambda kernel, _: vendi_in_place(kernel),  # last: it spoils the kernel
        }
        names = [name for name in takes if name in (self.context.options.metrics or takes)]

        def measure(rows: Sequence[int]) -> list[float]:
            kernel, texts = self.kernel_of(rows), [self.texts[row].text for row in rows]
            return [takes[name](kernel, texts) for name in names]

        columns = zip(names, np.transpose([*map(measure, self.groups())]), strict=True)
        return {n: Measure.mean_of(self.context.design.grouped, values) for n, values in columns}

    @cached_property
    def vectors(self) -> np.ndarray:
        return self.context.embed([text.text for text in self.texts])

    @cached_property
    def mauve(self) -> Future[list[float]]:
        real = self.context.reference_vectors
        return start_mauve(real, self.vectors[self.draw(len(real))])

    @cached_property
    def labels(self) -> np.ndarray:  # [num_groups, size]
        """The judge's reading of each group."""
        self.require_prompts()
        groups = [subsample(rows, MAX_READ_TOGETHER) for rows in self.groups()]
        labels = self.context.judge.sort([[self.texts[row] for row in rows] for rows in groups])
        if (num_unread := np.isnan(labels[:, 0]).sum()) > len(labels) / 10:
            raise Undefined(f"the judge gave no labels for {num_unread} of {len(labels)} prompts")
        return labels

    def draw(self, size: int) -> list[int]:
        return subsample(range(len(self.texts)), size)

    def words_of(self, rows: Sequence[int]) -> list[np.ndarray]:
        return [self.words[row] for row in rows]

    def kernel_of(self, rows: Sequence[int]) -> np.ndarray:
        return ngram_kernel(self.words_of(rows))

    def require_prompts(self) -> None:
        if not all(text.has_prompt for text in self.texts):
            raise Undefined("the texts come without their prompts")

    def quality_sample(self) -> list[Text]:
        self.require_prompts()
        size = self.context.options.quality_samples or len(self.texts)
        return [self.texts[row] for rows in self.rows.values() for row in subsample(rows, size)]

    def groups(self) -> list[list[int]]:
        design = self.context.design
        if not design.grouped:
            raise Undefined("no prompt has two texts; see the corpus metrics")
        return [subsample(self.rows[prompt], design.group_size) for prompt in design.grouped]


def per_text(texts: Sequence[Text], values: Sequence[float] | np.ndarray) -> Measure:
    return Measure.mean_of([prompt_key(text.prompt) for text in texts], values)
