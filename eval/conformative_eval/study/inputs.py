"""A study's prompts, and the human stories that may come with them."""

from dataclasses import replace
from typing import Any, NamedTuple

from conformative_client import Prompt, read_prompts
from conformative_client.containers import Source
from conformative_client.run import id_order
from conformative_client.values import is_missing
from conformative_eval.models.tokens import Cutter
from conformative_eval.texts import Text, asked_by

_STORY_COLUMNS = ("story", "text")


class Inputs(NamedTuple):
    prompts: list[Prompt]
    stories: list[Text]  # whole, and in the order that a run's texts are read in

    def references(self, tokenizer: str, max_tokens: int) -> list[Text]:
        """The stories under the samples' budget, or length would be scored as diversity."""
        cutter = Cutter(tokenizer)
        cuts = (cutter.cut_after(story.incipit, story.text, max_tokens) for story in self.stories)
        return [
            story._replace(text=cut, ended=cut == story.text)
            for story, cut in zip(self.stories, cuts, strict=True)
        ]

    def bare(self) -> Inputs:
        """With each prompt as `Prompt.bare` gives it."""
        own = {asked_by(prompt).prompt: asked_by(prompt.bare()).prompt for prompt in self.prompts}
        stories = [
            story._replace(prompt=own.get(story.prompt, story.prompt)) for story in self.stories
        ]
        return Inputs([prompt.bare() for prompt in self.prompts], stories)


def read_inputs(source: Source, **reading: Any) -> Inputs:
    """Beside an `incipit` or not, a `story` column holds a reference; so does `text` beside one."""
    prompts, stories = [], {}
    for prompt in read_prompts(source, **reading):
        columns = {k.casefold(): v for k, v in prompt.columns.items() if not is_missing(v)}
        names = _STORY_COLUMNS if prompt.incipit else _STORY_COLUMNS[:1]
        if story := next((str(columns[n]).strip() for n in names if columns.get(n)), ""):
            incipit = prompt.incipit if story.startswith(prompt.incipit) else ""
            stories[id_order(prompt.id)] = asked_by(prompt)._replace(text=story, incipit=incipit)
        others = {k: v for k, v in prompt.columns.items() if k.casefold() not in names}
        prompts.append(replace(prompt, columns=others))
    return Inputs(prompts, [stories[place] for place in sorted(stories)])
