"""Raw embeddings from a Hugging Face encoder: the mean of its last hidden states."""

import json

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from conformative import UserError
from conformative_eval.models.batches import DEVICE, batches
from conformative_eval.models.checkpoints import find_file

_JINA_TASK = "text_matching"


class Encoder:
    def __init__(self, name: str, window: int | None = None) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
            if model.config.model_type == "jina_embeddings_v3":  # no adapter applies until loaded
                model.load_adapter(name, _JINA_TASK, adapter_kwargs={"subfolder": _JINA_TASK})
        except ValueError as error:
            raise UserError(f"cannot load the embedder {name}: {error}") from None
        self._model = model.to(DEVICE).eval()
        limits = [self._tokenizer.model_max_length, window]
        limits.append(getattr(model.config, "max_position_embeddings", None))
        if window is None and (path := find_file(name, "sentence_bert_config.json")):
            limits.append(json.loads(path.read_bytes()).get("max_seq_length"))  # as it was trained
        self._window = min(limit for limit in limits if limit)

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> np.ndarray:  # [num_texts, width]
        """Every token of every window counts once."""
        windows = self._tokenizer(
            texts, truncation=True, max_length=self._window, return_overflowing_tokens=True
        )
        owners = torch.tensor(windows["overflow_to_sample_mapping"])
        sums = torch.zeros(len(texts), self._model.config.hidden_size)
        counts = torch.zeros(len(texts), 1)
        for rows, ids, mask in batches(windows["input_ids"], self._tokenizer.pad_token_id or 0):
            hidden = self._model(input_ids=ids, attention_mask=mask).last_hidden_state
            sums.index_add_(0, owners[rows], (hidden * mask[..., None]).sum(1).cpu())
            counts.index_add_(0, owners[rows], mask.sum(1, keepdim=True).float().cpu())
        return (sums / counts).numpy()
