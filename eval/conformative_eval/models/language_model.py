"""Log-probabilities of replies under a Hugging Face causal language model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from conformative import UserError
from conformative_eval.models.batches import DEVICE, batches
from conformative_eval.texts import Text

_MAX_WINDOW = 4096  # bounds the memory that the logits take
_DTYPE = "float32" if DEVICE.type == "cpu" else "auto"  # Most processors only emulate 16 bits.


class LanguageModel:
    def __init__(self, name: str) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model: Any = AutoModelForCausalLM.from_pretrained(
                name, dtype=_DTYPE, trust_remote_code=False
            )
        except ValueError as error:
            raise UserError(f"cannot load the reference model {name}: {error}") from None
        self._model = model.to(DEVICE).eval()
        limit = getattr(model.config, "max_position_embeddings", _MAX_WINDOW)
        self._window = min(limit, _MAX_WINDOW)

    @torch.inference_mode()
    def __call__(self, texts: list[Text]) -> np.ndarray:  # [num_texts, 1], nats for each token
        windows = [(row, *window) for row, t in enumerate(texts) for window in self._windows(t)]
        sums, counts = np.zeros(len(texts)), np.zeros(len(texts))
        for rows, ids, mask in batches([ids for _, ids, _ in windows], pad_id=0):
            logits = self._model(input_ids=ids, attention_mask=mask, use_cache=False).logits
            for place, row in enumerate(rows):
                owner, tokens, first = windows[row]
                predicted = logits[place, first - 1 : len(tokens) - 1].float()
                actual = ids[place, first : len(tokens)]
                sums[owner] -= cross_entropy(predicted, actual, reduction="sum").item()
                counts[owner] += len(actual)
        return (sums / np.where(counts, counts, np.nan))[:, None]

    def _chat(self, text: Text) -> str:
        turns = text.turns or [("user", text.prompt)]
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError:  # Gemma 2, for one, takes no system turn.
            if not text.turns:
                raise
            return self._chat(text._replace(turns=()))

    def _windows(self, text: Text) -> Iterator[tuple[list[int], int]]:
        """Token ids, and the first that is scored. Later windows overlap by half."""
        tokenizer = self._tokenizer
        if tokenizer.chat_template:
            context = tokenizer(self._chat(text), add_special_tokens=False)["input_ids"]
        else:
            context = tokenizer(f"{text.prompt}\n\n", verbose=False)["input_ids"]
        reply = tokenizer(
            text.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids = context + reply["input_ids"]
        first = len(context) + sum(end <= len(text.incipit) for _, end in reply["offset_mapping"])
        while first < len(ids):
            start = 0 if first < self._window else first - self._window // 2
            yield ids[start : start + self._window], first - start
            first = start + self._window
