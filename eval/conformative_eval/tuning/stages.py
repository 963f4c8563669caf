"""One study on three sets of prompts: the sweep, the held-out prompts, and those to refuse."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from conformative import UserError
from conformative_client.notices import notify
from conformative_eval.study.analysis import Sets, analyse
from conformative_eval.study.arms import Arms
from conformative_eval.study.goal import Goal
from conformative_eval.study.inputs import Inputs
from conformative_eval.study.results import Comparison, Results
from conformative_eval.study.servers import Servers
from conformative_eval.study.spec import Study
from conformative_eval.tuning.choice import decide, shortlist
from conformative_eval.tuning.grid import BASELINE, family
from conformative_eval.tuning.holdout import split
from conformative_eval.tuning.snippets import body_of, flags_of


class Tuning(BaseModel):
    """The shape of report.json."""

    recommended: str
    verdict: list[str]  # the conclusion, and then remarks
    finalists: list[str]
    closest: list[str]  # of the mixtures, or of the plain settings, if they have no finalist
    flags: str  # for `conformative generate`
    body: dict[str, Any]  # to add to a request
    diversity: str
    max_loss: dict[str, float]
    families: dict[str, str]  # by setting
    tests: list[Comparison]  # on the held-out prompts
    sweep: Results
    held_out: Results | None
    refusals: Results | None


def tune(
    study: Study, goal: Goal, inputs: Inputs, to_refuse: Inputs | None, out: Path, servers: Servers
) -> tuple[Tuning, Sets]:
    """The outcome, and the sweep's texts. The study's first arm is the baseline."""

    def conduct(arms: Arms, names: Collection[str]) -> tuple[Results, Sets]:
        if problems := arms.generate(names, servers):
            raise UserError("\n".join(problems))
        return analyse(arms, names)

    tuning_inputs, held_inputs = split(inputs, out / "sweep")
    arms = Arms(study, tuning_inputs, out / "sweep")
    families = {name: family(study.arms[name]) for name in _servable(arms, servers)}
    sweep, texts = conduct(arms, families)
    if reason := sweep.scores.sets[BASELINE][goal.diversity].reason:
        raise UserError(f"the baseline has no {goal.diversity}: {reason}.")

    held_out = refusals = None
    short = shortlist(families, sweep.scores, goal)
    if short.finalists:
        names = [BASELINE, *short.finalists]
        held_out, _ = conduct(Arms(study, held_inputs, out / "held-out"), names)
    verdict = decide(short, families, sweep.scores, held_out, goal)
    if to_refuse:
        counting = study.model_copy(update={"scoring": study.scoring.of("refusals")})
        names = list(dict.fromkeys([BASELINE, verdict.name]))
        refusals, _ = conduct(Arms(counting, to_refuse, out / "refusals"), names)
        rates = refusals.scores.sets.items()
        shares = ", ".join(f"{name} {rate['refusals'].value:.0%}" for name, rate in rates)
        verdict.sentences.append(f"Replies that refuse your refusal prompts: {shares}.")

    return Tuning(
        recommended=verdict.name,
        verdict=verdict.sentences,
        finalists=short.finalists,
        closest=short.closest,
        flags=flags_of(sweep.settings[verdict.name]),
        body=body_of(sweep.settings[verdict.name]),
        diversity=goal.diversity,
        max_loss={metric: goal.max_loss[metric] for metric in goal.losses(sweep.scores, BASELINE)},
        families=families,
        tests=verdict.tests,
        sweep=sweep,
        held_out=held_out,
        refusals=refusals,
    ), texts


def _servable(arms: Arms, servers: Servers) -> list[str]:
    """The baseline's folder says whether the server has a base, so a finished sweep needs none."""
    study = arms.study
    arms.generate([BASELINE], servers)
    pair = arms.run(BASELINE, study.seeds[0]).manifest.model.conformative
    if pair is None or pair["base"]:
        return list(study.arms)
    notify("the baseline's server has no base, so the settings with a gamma below 1 are left out")
    return [name for name in study.arms if study.settings_of(name).gamma in (None, 1)]
