"""Which prompts to tune on, and which to hold out."""

from collections.abc import Callable
from pathlib import Path

from conformative import UserError
from conformative_client import Prompt, Run
from conformative_client.generation import begun_bare
from conformative_client.notices import notify
from conformative_client.prompts import input_hash
from conformative_client.run import MANIFEST
from conformative_eval.scoring.design import subsample
from conformative_eval.study.inputs import Inputs
from conformative_eval.texts import asked_by, prompt_key

MIN_PROMPTS, ENOUGH_PROMPTS = 6, 30


def split(inputs: Inputs, sweep: Path | None = None) -> tuple[Inputs, Inputs]:
    """Two thirds of the prompts to tune on, and the rest. A prompt's rows stay together.

    A `sweep` folder that was split by the prompts' own column alone keeps that split.
    """
    by_column = _split(inputs, lambda prompt: prompt.bare().prompt)
    for manifest in sweep.glob(f"arms/*/*/{MANIFEST}") if sweep else ():
        run, (tuning, held_out) = Run(manifest.parent), by_column
        if run.manifest.input_sha256 == input_hash(tuning.prompts):
            return tuning, held_out
        if begun_bare(run, tuning.prompts):
            return tuning.bare(), held_out.bare()
    num_prompts = len({prompt_key(asked_by(prompt).prompt) for prompt in inputs.prompts})
    if num_prompts < MIN_PROMPTS:
        raise UserError(
            f"tuning holds prompts out, so it needs {MIN_PROMPTS} different ones and got "
            f"{num_prompts}. {ENOUGH_PROMPTS} or more give a firm answer."
        )
    if num_prompts < ENOUGH_PROMPTS:
        notify(f"{num_prompts} prompts can confirm only a large gain; {ENOUGH_PROMPTS} are better")
    return _split(inputs, lambda prompt: asked_by(prompt).prompt)


def _split(inputs: Inputs, text_of: Callable[[Prompt], str]) -> tuple[Inputs, Inputs]:
    rows = [(prompt_key(text_of(prompt)), prompt) for prompt in inputs.prompts]
    keys = list(dict.fromkeys(key for key, _ in rows))
    held = set(subsample(keys, max(MIN_PROMPTS // 2, len(keys) // 3)))
    tuning = [prompt for key, prompt in rows if key not in held]
    held_out = [prompt for key, prompt in rows if key in held]
    return inputs._replace(prompts=tuning), inputs._replace(prompts=held_out)
