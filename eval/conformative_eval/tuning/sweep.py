"""Tuning as three studies: the sweep, its confirmation on held-out prompts, and refusals."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from conformative import UserError
from conformative_client import Server, Settings
from conformative_eval.scoring import check_models
from conformative_eval.scoring.design import subsample
from conformative_eval.scoring.options import Scoring
from conformative_eval.study.analysis import Sets, analyse
from conformative_eval.study.arms import Arms
from conformative_eval.study.inputs import Inputs
from conformative_eval.study.results import Comparison, Results
from conformative_eval.study.spec import Pair, Study
from conformative_eval.texts import prompt_key
from conformative_eval.tuning.choice import Goal, decide, finalists
from conformative_eval.tuning.grid import BASELINE, Candidate, Family

MIN_PROMPTS = 6


class Tuning(BaseModel):
    """The shape of report.json."""

    recommended: str
    verdict: list[str]
    flags: str  # for `conformative generate`
    body: dict[str, Any]  # to add to a request
    diversity: str
    max_loss: dict[str, float]
    families: dict[str, Family]  # by setting
    tests: list[Comparison]  # on the held-out prompts
    sweep: Results
    held_out: Results | None
    refusals: Results | None


class Tuner(NamedTuple):
    out: Path
    settings: Settings  # the baseline's, and whatever a candidate does not change
    scoring: Scoring
    server: Server  # with no URL given, one is started for `pair`
    pair: Pair
    goal: Goal
    n: int

    def tune(
        self, inputs: Inputs, tried: Sequence[Candidate], refusal_inputs: Inputs | None = None
    ) -> tuple[Tuning, Sets]:
        """The outcome, and the sweep's texts. `tried` starts with the baseline."""
        tuning_inputs, held_inputs = split(inputs)
        wanted = ("vendi_ngram", self.goal.diversity, *self.goal.max_loss, "length")
        metrics = [m for m in wanted if m != "judge" or self.scoring.judge_url]
        metrics = list(dict.fromkeys([*metrics, *self.scoring.metrics]))
        check_models(self.scoring.model_copy(update={"metrics": tuple(metrics)}))

        sweep, texts = self._study("sweep", tuning_inputs, tried, metrics)
        if reason := sweep.scores.sets[BASELINE][self.goal.diversity].reason:
            raise UserError(f"the baseline has no {self.goal.diversity}: {reason}.")
        held_out = refusals = None
        if best := finalists(tried, sweep.scores, self.goal):
            held_out, _ = self._study("held-out", held_inputs, [tried[0], *best], metrics)
        verdict = decide(best, held_out.scores if held_out else None, self.goal)
        if refusal_inputs:
            chosen = [c for c in tried if c.name in (BASELINE, verdict.name)]
            refusals, _ = self._study("refusals", refusal_inputs, chosen, ["refusals"])
            rates = refusals.scores.sets.items()
            shares = ", ".join(f"{name} {rate['refusals'].value:.0%}" for name, rate in rates)
            verdict.sentences.append(f"Replies that refuse your refusal prompts: {shares}.")

        sent = sweep.settings[verdict.name]
        tuning = Tuning(
            recommended=verdict.name,
            verdict=verdict.sentences,
            flags=_flags(sent),
            body=_main_options(sent) | sent["extra_body"],
            diversity=self.goal.diversity,
            max_loss={
                metric: self.goal.max_loss[metric] for metric in self.goal.limits(sweep.scores)
            },
            families={candidate.name: candidate.family for candidate in tried},
            tests=verdict.tests,
            sweep=sweep,
            held_out=held_out,
            refusals=refusals,
        )
        return tuning, texts

    def _study(
        self, stage: str, inputs: Inputs, tried: Sequence[Candidate], metrics: Sequence[str]
    ) -> tuple[Results, Sets]:
        table = {
            "title": "Tuning",
            "seeds": [self.settings.seed],
            "match_length": False,
            "data": {"n": self.n},
            "pair": self.pair,
            "sampling": self.settings.model_dump(exclude={"seed", "gamma"}),
            "arms": {candidate.name: candidate.arm() for candidate in tried},
            "scoring": self.scoring.model_copy(update={"metrics": tuple(metrics)}),
        }
        study = Study.parse(table, "the settings to try")
        arms = Arms(study, inputs.prompts, self.out / stage)
        if problems := arms.generate(study.arms, self.server):
            raise UserError("\n".join(problems))
        return analyse(arms, inputs, study.arms)


def split(inputs: Inputs) -> tuple[Inputs, Inputs]:
    """Two thirds of the prompts to tune on, and the rest. A prompt's rows stay together."""
    keys = list(dict.fromkeys(prompt_key(prompt.prompt) for prompt in inputs.prompts))
    if len(keys) < MIN_PROMPTS:
        raise UserError(
            f"tuning holds prompts out, so it needs {MIN_PROMPTS} different ones and got "
            f"{len(keys)}. Thirty or more give a firm answer."
        )
    held = set(subsample(keys, max(MIN_PROMPTS // 2, len(keys) // 3)))
    tuning = [prompt for prompt in inputs.prompts if prompt_key(prompt.prompt) not in held]
    held_out = [prompt for prompt in inputs.prompts if prompt_key(prompt.prompt) in held]
    return inputs._replace(prompts=tuning), inputs._replace(prompts=held_out)


def _main_options(sent: dict[str, Any]) -> dict[str, Any]:
    return {key: sent[key] for key in ("model", "gamma", "temperature", "top_p") if key in sent}


def _flags(sent: dict[str, Any]) -> str:
    options = _main_options(sent)
    if sent["extra_body"]:
        options["extra_body"] = json.dumps(sent["extra_body"])
    words = ((f"--{key.replace('_', '-')}", str(value)) for key, value in options.items())
    return shlex.join(word for pair in words for word in pair)
