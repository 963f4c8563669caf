"""Tuning as three studies: the sweep, its confirmation on held-out prompts, and refusals."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from conformative import UserError
from conformative_client import Server, Settings
from conformative_client.commands.options import flag_of
from conformative_client.settings import OPTIONS
from conformative_eval.scoring import check_models
from conformative_eval.scoring.catalogue import JUDGED
from conformative_eval.scoring.options import Scoring
from conformative_eval.study.analysis import Sets, analyse
from conformative_eval.study.arms import Arms
from conformative_eval.study.inputs import Inputs
from conformative_eval.study.results import Comparison, Results
from conformative_eval.study.spec import Pair, Study
from conformative_eval.tuning.choice import Goal, decide, finalists
from conformative_eval.tuning.grid import BASELINE, Candidate, Family
from conformative_eval.tuning.holdout import split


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
        tuning_inputs, held_inputs = split(inputs, self.out / "sweep")
        wanted = (
            "vendi_ngram",
            self.goal.diversity,
            "near_duplicates",
            *self.goal.max_loss,
            "length",
        )
        metrics = [m for m in wanted if m not in JUDGED or self.scoring.judge_url]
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
            body=_body(sent) | sent["extra_body"],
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
            "seeds": [self.settings.seed or 0],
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


def _body(sent: dict[str, Any]) -> dict[str, Any]:
    names = ("model", "gamma", "temperature", "top_p", *OPTIONS)
    return {name: sent[name] for name in names if name in sent}


def _flags(sent: dict[str, Any]) -> str:
    words = []
    for name, value in _body(sent).items():
        if isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            for item in map(str, value if isinstance(value, list) else [value]):
                words += [f"{flag_of(name)}={item}"] if item[:1] == "-" else [flag_of(name), item]
    if sent["extra_body"]:
        words += ["--extra-body", json.dumps(sent["extra_body"])]
    return shlex.join(words)
