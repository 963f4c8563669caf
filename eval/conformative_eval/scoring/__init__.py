"""Scores for one or more sets of texts, taken so that the sets can be compared."""

from contextlib import suppress

import numpy as np

from conformative import UserError
from conformative_client import Server
from conformative_client.containers import Source
from conformative_client.endpoint import Endpoint
from conformative_eval.metrics import Undefined
from conformative_eval.metrics.diversity import MAX_NGRAM_TEXTS
from conformative_eval.models.checkpoints import fingerprint
from conformative_eval.models.embedder import Embedder
from conformative_eval.scoring.catalogue import EMBEDDED, JUDGED, METRICS
from conformative_eval.scoring.design import choose_design, num_words, written
from conformative_eval.scoring.options import Scoring
from conformative_eval.scoring.results import Measure, Scores
from conformative_eval.scoring.sets import read_sets
from conformative_eval.scoring.subject import CORPUS_SAMPLE, Context, Subject
from conformative_eval.texts import prompt_key

_ENOUGH_FOR_MAUVE = 2000
_UNLIKE_LENGTHS = 1.25


def score(sets: Source, reference: Source = None, options: Scoring | None = None) -> Scores:
    """Measure one set of texts, or each in a dict of named sets or a list of runs.

    A set, like `reference`, is a list of `Text`s or anything that `read_texts` reads. One that is
    `reference` itself is not measured against itself.
    """
    options = options or Scoring()
    names = chosen_metrics(options)
    sets, (reference, remarks) = read_sets(sets, reference)
    design = choose_design(sets)
    if "vendi_ngram" in names and design.group_size > MAX_NGRAM_TEXTS:
        raise UserError(
            f"vendi_ngram takes at most {MAX_NGRAM_TEXTS:,} texts of a prompt, and got "
            f"{design.group_size:,}. Score fewer, or name the other metrics with --metrics."
        )
    notes = [*remarks, *design.notes]
    asked = set(design.prompts)
    human = written(text for text in reference if prompt_key(text.prompt) in asked)
    if reference and not human:
        human = written(reference)
        notes.append("The references answer other prompts, which lowers every score against them.")
    elif human and (num_lacking := len(asked - {prompt_key(text.prompt) for text in human})):
        notes.append(f"Prompts with no reference, which lower Precision and MAUVE: {num_lacking}.")
    context = Context(design, options, human)

    measures, lengths = {}, []
    for name, texts in sets.items():
        subject = Subject(texts, context)
        if "mauve" in names and texts is not reference:
            with suppress(Undefined):  # `_take` records the reason.
                _ = subject.mauve  # It runs beside the other metrics.
        measures[name] = {m: _take(m, subject, texts is reference) for m in names}
        lengths.append(np.mean([num_words(text) for text in subject.texts]))

    if max(lengths) > _UNLIKE_LENGTHS * min(lengths):
        notes.append(
            f"Mean lengths run from {min(lengths):.0f} to {max(lengths):.0f} words, and length "
            "alone moves diversity. A study also scores at equal lengths."
        )
    if design.pool_size > CORPUS_SAMPLE:
        notes.append(f"Corpus metrics use {CORPUS_SAMPLE} texts of each set, drawn at random.")
    size = len(context.reference)
    if size and (size < len(human) or size < design.pool_size):
        notes.append(f"Precision, Recall and MAUVE use {size} texts of each side, drawn at random.")
    if "mauve" in names and 0 < size < _ENOUGH_FOR_MAUVE:
        notes.append(f"MAUVE needs thousands of texts to mean much, and has {size} on each side.")
    return Scores(
        sets=measures,
        num_prompts=len(design.prompts),
        group_size=design.group_size,
        entropy_rank=context.entropy_rank,
        models=_models(options, context),
        notes=notes,
    )


def chosen_metrics(options: Scoring) -> list[str]:
    if unknown := [name for name in options.metrics if name not in METRICS]:
        raise UserError(f'there is no metric "{unknown[0]}". Choose from: {", ".join(METRICS)}.')
    unasked = dict.fromkeys(JUDGED, not options.judge_url)
    unasked["likelihood"] = not options.reference_model
    return list(options.metrics) or [name for name in METRICS if not unasked.get(name)]


def check_models(options: Scoring) -> None:
    """Raise `UserError` now for what would otherwise fail after hours of generation."""
    if EMBEDDED.intersection(chosen_metrics(options)) and not options.embedder_url:
        _ = Embedder(options.embedder).identity
    if options.reference_model:
        fingerprint(options.reference_model)


def _take(metric: str, subject: Subject, is_reference: bool) -> Measure:
    if is_reference and metric in ("precision", "recall", "mauve"):
        return Measure(reason="these are the references")
    try:
        return METRICS[metric](subject)
    except Undefined as error:
        return Measure(reason=str(error))


def _models(options: Scoring, context: Context) -> dict[str, str]:
    embeds = EMBEDDED.intersection(chosen_metrics(options))
    models = {"embedder": context.embed.name} if embeds else {}
    if options.reference_model:
        models["reference model"] = options.reference_model
    if options.judge_url:
        address = Endpoint(Server(url=options.judge_url)).name
        models["judge"] = f"{options.judge_model or 'the default model'} at {address}"
    return models
