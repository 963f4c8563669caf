"""A study's prompts, and the human stories that may come with them."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from conformative_client import Prompt, read_prompts
from conformative_eval.models.tokens import Cutter
from conformative_eval.texts import Text, id_order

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


def read_inputs(path: Path | str, prompt_field: str = "prompt") -> Inputs:
    """Beside an `incipit` or not, a `story` column holds a reference; so does `text` beside one."""
    prompts, stories = [], {}
    for prompt in read_prompts(path, prompt_field):
        columns = {name.casefold(): value for name, value in prompt.columns.items()}
        names = _STORY_COLUMNS if prompt.incipit else _STORY_COLUMNS[:1]
        if story := next((str(columns[n]).strip() for n in names if columns.get(n)), ""):
            incipit = prompt.incipit if story.startswith(prompt.incipit) else ""
            stories[id_order(prompt.id)] = Text(prompt.prompt, story, incipit)
        others = {k: v for k, v in prompt.columns.items() if k.casefold() not in names}
        prompts.append(replace(prompt, columns=others))
    return Inputs(prompts, [stories[place] for place in sorted(stories)])
