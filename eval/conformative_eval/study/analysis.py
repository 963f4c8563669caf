"""From the arms' texts to scores, tests and the share of the gap closed."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from conformative import UserError
from conformative_client.notices import notify
from conformative_eval.metrics import Undefined
from conformative_eval.scoring import chosen_metrics, score
from conformative_eval.scoring.catalogue import PAPER_PER_PROMPT, QUALITY
from conformative_eval.scoring.design import by_prompt, choose_design, match_lengths
from conformative_eval.scoring.results import Measure, Scores, paired
from conformative_eval.statistics import gap_closed, holm, paired_test
from conformative_eval.study.arms import Arms
from conformative_eval.study.results import Comparison, Findings, Results
from conformative_eval.study.spec import HUMAN, Experiment, Gap
from conformative_eval.texts import Text

Sets = dict[str, list[Text]]


def analyse(arms: Arms, names: Iterable[str]) -> tuple[Results, Sets]:
    """The results for those of `names` that have run, and the first seed's texts."""
    study = arms.study
    texts = {name: arms.texts(name) for name in names}
    ready = {name: by_seed for name, by_seed in texts.items() if by_seed}
    if not ready:
        raise UserError("no arm has all its samples yet, so there is nothing to score.")
    by_seed = [dict(zip(ready, sets, strict=True)) for sets in zip(*ready.values(), strict=True)]
    notes = [f"{name} is left out: it has not finished." for name in texts if name not in ready]
    notes += [note for name in ready for note in arms.notes(name)]

    notify("scoring")
    reference = _references(arms, list(ready), notes)
    human = {HUMAN: reference} if _fits(reference, by_seed[0]) else {}
    scores = _over_seeds([score(sets | human, reference, study.scoring) for sets in by_seed])
    scores.notes = notes + scores.notes
    matched = None
    metrics = tuple(m for m in chosen_metrics(study.scoring) if m in PAPER_PER_PROMPT)
    if study.match_length and metrics and len(ready) > 1 and scores.group_size > 1:
        options = study.scoring.of(*metrics, "length")
        matched = _over_seeds([score(match_lengths(sets), (), options) for sets in by_seed])

    first, *others = ready
    claims = tuple(f"{name} > {first}" for name in others)
    default = Experiment(title=f"Against {first}", arms=tuple(ready), comparisons=claims)
    experiments = study.experiments or {"arms": default}
    findings = {key: _findings(e, scores, matched) for key, e in experiments.items()}
    results = Results(
        title=study.title,
        description=study.description,
        version=metadata.version("conformative"),
        seeds=list(study.seeds),
        scores=scores,
        length_matched=matched,
        experiments={key: found for key, found in findings.items() if found},
        gap_closed=_gap_closed(study.gap, scores) if study.gap else {},
        settings={name: _settings(arms, name) for name in ready},
    )
    return results, by_seed[0] | human


def compare(
    scores: Scores | None, pairs: Iterable[tuple[str, str]], metrics: Sequence[str]
) -> list[Comparison]:
    """One family of paired tests. A metric that neither arm has is left out."""
    sets = scores.sets if scores else {}
    family = [
        Comparison(first=first, second=second, metric=metric)
        for first, second in pairs
        for metric in metrics
        if first in sets and second in sets and metric in sets[first]
        if sets[first][metric].per_prompt or sets[second][metric].per_prompt
    ]
    for c in family:
        try:
            c.test = paired_test(*paired(sets[c.first][c.metric], sets[c.second][c.metric]))
        except Undefined as error:
            c.reason = str(error)
    tests = [c.test for c in family if c.test]
    for test, p in zip(tests, holm([test.p_two_sided for test in tests]), strict=True):
        test.p_holm = p
    return family


def _references(arms: Arms, names: list[str], notes: list[str]) -> list[Text]:
    study, inputs = arms.study, arms.inputs
    generated = [name for name in names if not study.arms[name].file]
    if not inputs.stories:
        return []
    budget = max(study.settings_of(name).max_tokens for name in generated or names)
    tokenizer = study.data.tokenizer or study.pair.instruct
    if not tokenizer and generated:
        model = arms.run(generated[0], study.seeds[0]).manifest.model
        tokenizer = (model.conformative or {}).get("instruct") or model.root
    if not tokenizer:
        raise UserError("the human stories must be cut to the samples' budget: set data.tokenizer.")
    notes.append(f"Human references are cut {budget} tokens after the incipit ({tokenizer}).")
    if any(story.incipit for story in inputs.stories):
        notes.append(
            "Samples open as their references do, which raises Precision, Recall and MAUVE."
        )
    return inputs.references(tokenizer, budget)


def _fits(reference: list[Text], sets: Sets) -> bool:
    """Whether the references can be scored as an arm without shrinking the others' groups."""
    design, rows = choose_design(sets), by_prompt(reference)
    enough = all(len(rows.get(prompt, ())) >= design.group_size for prompt in design.prompts)
    return enough and len(reference) >= design.pool_size


def _over_seeds(by_seed: list[Scores]) -> Scores:
    first = by_seed[0]
    sets = {
        name: {m: Measure.over_seeds([s.sets[name][m] for s in by_seed]) for m in measures}
        for name, measures in first.sets.items()
    }
    notes = list(dict.fromkeys(note for scores in by_seed for note in scores.notes))
    if len({(scores.group_size, scores.entropy_rank) for scores in by_seed}) > 1:
        notes.append("Group sizes differ between seeds. Those shown are the first seed's.")
    return first.model_copy(update={"sets": sets, "notes": notes})


def _findings(experiment: Experiment, scores: Scores, matched: Scores | None) -> Findings | None:
    shown = [name for name in experiment.shown if name in scores.sets]
    if len(shown) < min(2, len(experiment.shown)):
        return None
    return Findings(
        title=experiment.title,
        arms=shown,
        diversity=compare(scores, experiment.pairs, ("distinct_usable", *PAPER_PER_PROMPT)),
        length_matched=compare(matched, experiment.pairs, PAPER_PER_PROMPT),
        quality=compare(scores, experiment.pairs, QUALITY),
    )


def _gap_closed(gap: Gap, scores: Scores) -> dict[str, dict[str, Measure]]:
    sets = scores.sets
    if not {gap.base, gap.instruct} <= sets.keys():
        return {}

    def share(measures: Mapping[str, Measure], metric: str) -> Measure:
        try:
            ends = sets[gap.instruct][metric], sets[gap.base][metric]
            value, interval = gap_closed(*paired(measures[metric], *ends))
        except Undefined as error:
            return Measure(reason=str(error))
        return Measure(value=value, interval=interval)

    return {
        name: {metric: share(measures, metric) for metric in PAPER_PER_PROMPT if metric in measures}
        for name, measures in sets.items()
        if name not in (gap.base, gap.instruct, HUMAN)
    }


def _settings(arms: Arms, name: str) -> dict[str, Any]:
    if file := arms.study.arms[name].file:
        return {"file": Path(file).name}
    manifest = arms.run(name, arms.study.seeds[0]).manifest
    sent = manifest.settings.model_dump(exclude={"seed"}, exclude_none=True)
    return sent | {"n": arms.study.data.n, "server": manifest.model.conformative}
