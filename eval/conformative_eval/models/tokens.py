"""Cutting a text after a number of tokens, and never inside a character."""

import tiktoken
from tokenizers import Tokenizer

from conformative import UserError
from conformative_eval.models.checkpoints import require_file

PAPER_TOKENIZER = "o200k_base"


class Cutter:
    """Counts with a tiktoken encoding, or with the tokenizer of a Hugging Face model."""

    def __init__(self, name: str = PAPER_TOKENIZER) -> None:
        self._encoding = None
        if name in tiktoken.list_encoding_names():
            try:
                self._encoding = tiktoken.get_encoding(name)
            except OSError:
                raise UserError(
                    f"cannot download {name}. Put a copy in TIKTOKEN_CACHE_DIR, or name a "
                    "Hugging Face model as the tokenizer."
                ) from None
        else:
            self._tokenizer = Tokenizer.from_file(str(require_file(name, "tokenizer.json")))
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()

    def cut(self, text: str, num_tokens: int) -> str:
        """The start of `text`, less trailing space: a model cannot continue from a space."""
        if self._encoding:
            token_ids = self._encoding.encode_ordinary(text)[:num_tokens]
            return self._encoding.decode(token_ids, errors="ignore").rstrip()
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        # The pieces of a split character all start where it does, so it is left out whole.
        return text[: offsets[num_tokens][0] if len(offsets) > num_tokens else None].rstrip()

    def cut_after(self, incipit: str, story: str, num_tokens: int) -> str:
        """As much of `story` as a model with that budget could write after `incipit`."""
        return incipit + self.cut(story.removeprefix(incipit), num_tokens)
