"""The texts to score, out of a run, a file, a data set or a table."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from conformative import UserError
from conformative_client import Run, read_prompts
from conformative_client.bodies import placed
from conformative_client.containers import Source, as_run, name_of, peeked
from conformative_client.notices import notify
from conformative_client.questions import INPUTS, SYSTEMS
from conformative_client.run import id_order
from conformative_client.spreadsheet import is_export
from conformative_eval.answers import Answer, AnswerReader
from conformative_eval.texts import Text


class Reading(NamedTuple):
    texts: list[Text]
    notes: Sequence[str] = ()  # on what was left out or is missing


def read_texts(
    path: Source,
    prompt_field: str = "prompt",
    text_field: str | None = None,
    *,
    split: str | None = None,
    prompts: Source = None,
) -> list[Text]:
    """Read a `Run` or its folder, a file, a data set, a table or a list of rows.

    Rows with no text, or one that broke off, are left out and counted on standard error.
    `prompts` is the input of a batch whose output is read, since that holds only ids.
    """
    texts, notes = read_set(path, prompt_field, text_field, split=split, prompts=prompts)
    for note in notes:
        notify(f"{name_of(path)}: {note}")
    return texts


def read_set(
    source: Source,
    prompt_field: str = "prompt",
    text_field: str | None = None,
    *,
    split: str | None = None,
    prompts: Source = None,
) -> Reading:
    """`read_texts`, with the notes handed back. A `Reading` and `Text`s are taken as they are."""
    if isinstance(source, Reading):
        return source
    name = name_of(source)
    first, source = peeked(source, split)
    if isinstance(first, Text):
        given = list(source)
        texts = [text for text in given if isinstance(text.text, str)]
        reading = Reading(texts, _left_out(Counter({"no text": len(given) - len(texts)})))
    else:
        asked = [] if prompts is None else read_prompts(prompts, last_reply="replace")
        reader = AnswerReader(prompt_field, text_field, {p.id: p for p in asked} or None)
        reading = gather(reader.read(source, split))
    if not reading.texts:
        raise UserError(" ".join([f"{name}: there are no texts in it.", *reading.notes]))
    run = as_run(source)
    return reading._replace(notes=[*reading.notes, *_on_run(run)]) if run else reading


def gather(answers: Iterable[Answer]) -> Reading:
    """Samples are sorted, so that no score depends on when they arrived or what they are in."""
    kept, faults = [], Counter[str]()
    for record, text, fault in answers:
        if not text.prompt.strip():
            raise record.error('"prompt" is empty. Fill it in, since it groups the texts.')
        if fault:
            faults[fault] += 1
        else:
            keys = ("prompt_id", "index") if is_export(record.fields) else ()
            kept.append(([id_order(record.text(key)) for key in keys], text))
    kept.sort(key=lambda pair: pair[0])
    texts, notes = [text for _, text in kept], _left_out(faults)
    if not all(text.has_prompt for text in texts):
        notes.append("It holds no prompts, so each request counts as one. Add them with --prompts.")
    return Reading(texts, notes)


def _on_run(run: Run) -> Iterator[str]:
    if num_missing := run.num_missing():
        yield f"Samples that failed or are yet to come: {num_missing}."
    # A template is part of the method, so that runs with and without one can be compared.
    for name in sorted(
        placed(run.manifest.settings.template) - {"prompt", "incipit", *INPUTS, *SYSTEMS}
    ):
        yield f"Its template adds {{{name}}}, which does not divide a prompt's samples."


def _left_out(faults: Counter[str]) -> list[str]:
    return [f"Left out for {fault}: {count}." for fault, count in (+faults).items()]
