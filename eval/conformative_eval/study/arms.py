"""The arms' run folders: filling them, and reading them back."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from conformative import UserError
from conformative.options import SUFFIXES
from conformative_client import IncompleteRun, Run, ServedModel, Server, generate
from conformative_client.bodies import build_request, check_settings, resolve, with_xargs
from conformative_client.notices import notify
from conformative_client.prompts import input_hash
from conformative_eval.answers import AnswerReader
from conformative_eval.reading import Reading, gather, read_set
from conformative_eval.study.inputs import Inputs
from conformative_eval.study.servers import Servers, other_checkpoint, served_model
from conformative_eval.study.spec import Pair, Study
from conformative_eval.texts import Text


class Arms:
    """Each arm and seed has a run folder of the batch client. Studies may share them by name."""

    def __init__(self, study: Study, inputs: Inputs, out: Path) -> None:
        self.study, self.inputs, self._out = study, inputs, out
        self._num_samples = len(inputs.prompts) * study.data.n
        self._input_sha256 = input_hash(inputs.prompts)
        self._file = cache(self._read_file)

    def run(self, name: str, seed: int) -> Run:
        return Run(
            self._out / "arms" / quote(name, safe="=,+").replace("%20", ",") / f"seed-{seed}"
        )

    def generate(self, names: Iterable[str], servers: Servers) -> list[str]:
        """Make the samples that are missing, one server at a time. Returns what went wrong."""
        todo: dict[Pair, list[tuple[str, int]]] = {}
        reading_base = set()
        for name in names:
            if self.study.arms[name].file:
                self._file(name)  # better to fail now than after hours of generation
                continue
            check_settings(settings := self.study.settings_of(name))
            for prompt in self.inputs.prompts:
                if _reads_base(build_request(prompt, settings)[1]):
                    reading_base.add(name)
            for seed in self.study.seeds:
                if len(self._stored(name, seed)) < self._num_samples:
                    if self.study.arms[name].serve and not servers.are_own:
                        raise UserError(f"arm {name} needs a server of its own. Leave out --url.")
                    todo.setdefault(self.study.pair_of(name), []).append((name, seed))
        problems = []
        for pair, runs in todo.items():
            exposes = any(name in reading_base for name, _ in runs)
            server = servers.of(pair.with_flags("--expose-base") if exposes else pair)
            for name, seed in runs:
                try:
                    self._fill(name, seed, server)
                except IncompleteRun as error:
                    if next(error.run.samples(), None) is None:
                        raise  # a bad option, most likely, which should not wait for the end
                    problems.append(str(error))
        return problems

    def texts(self, name: str) -> list[list[Text]] | None:
        """The arm's texts for each seed, or None while some have not been asked for."""
        if self.study.arms[name].file:
            return [self._file(name).texts] * len(self.study.seeds)
        by_seed = {seed: self._stored(name, seed) for seed in self.study.seeds}
        for seed, texts in by_seed.items():
            if not texts or len(texts) + len(self.run(name, seed).failures()) < self._num_samples:
                return None
        return list(by_seed.values())

    def notes(self, name: str) -> list[str]:
        """On the arm's texts that are not scored."""
        if self.study.arms[name].file:
            return [f"{name}: {note}" for note in self._file(name).notes]
        runs, n = [self.run(name, seed) for seed in self.study.seeds], self.study.data.n
        counts = {
            "samples that failed and are not scored": sum(len(run.failures()) for run in runs),
            f"stored samples past the first {n} of a row, which a larger -n would score": sum(
                sample.index >= n for run in runs for sample in run.samples()
            ),
        }
        return [f"{name}: {what}: {count}." for what, count in counts.items() if count]

    def _read_file(self, name: str) -> Reading:
        arm = self.study.arms[name]
        return read_set(arm.file, arm.prompt_field, arm.text_field, split=arm.split)

    def _fill(self, name: str, seed: int, server: Server) -> None:
        settings = self.study.settings_of(name, seed)
        model = served_model(server, settings.model)
        if problem := other_checkpoint(self.study.pair_of(name), model):
            raise UserError(f"arm {name}: at this URL {problem}. Choose others with --arms.")
        notify(f"arm {name}, seed {seed}")
        settings = settings.model_copy(update={"model": model.id})
        folder = self.run(name, seed).path
        generate(self.inputs.prompts, folder, settings, server, n=self.study.data.n)

    def _stored(self, name: str, seed: int) -> list[Text]:
        """Refuses texts that other settings made. It needs no server, so scoring needs none."""
        run = self.run(name, seed)
        answers = AnswerReader().read(run) if run.is_begun else ()
        texts = gather(a for a in answers if a.record.fields["index"] < self.study.data.n).texts
        if not texts:
            return []
        stored, wanted = run.manifest, self.study.settings_of(name, seed)
        resolved = resolve(wanted, stored.model)
        if not _plays(stored.model, wanted.model):
            resolved = resolved.model_copy(update={"model": wanted.model})
        now = {"settings": resolved, "input_sha256": self._input_sha256}
        changes = stored.differences(stored.model_copy(update=now))
        if problem := "; ".join(changes) or other_checkpoint(
            self.study.pair_of(name), stored.model
        ):
            raise UserError(
                f"{run.path}: cannot resume, because {problem}. Change that back, rename the arm, "
                "or use another folder."
            )
        return texts


def _reads_base(body: dict[str, Any]) -> bool:
    """Whether only a server with --expose-base takes the request."""
    fields, role = with_xargs(body), body.get("model", "").rpartition(":")[2]
    return bool(role == "base" or fields.get("base_only") or fields.get("base_prompt"))


def _plays(model: ServedModel, role: str | None) -> bool:
    if model.conformative is None:
        return role in (None, "pair", "instruct")
    suffix = model.id.rpartition(":")[2]
    return (role or "pair") == (suffix if suffix in SUFFIXES else "pair")
