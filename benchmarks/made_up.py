"""Tokenizers that need no model hub, with their special tokens where SmolLM2 has them."""

from itertools import chain, islice, product
from string import ascii_lowercase

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

END_OF_TEXT, START_OF_TURN, END_OF_TURN = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
SPECIAL = [END_OF_TEXT, START_OF_TURN, END_OF_TURN, *(f"<|spare_{i}|>" for i in range(14))]
TEMPLATE = (
    "<|im_start|>system\nAnswer well.<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def made_up_tokenizers(size: int, text: str = "") -> list[PreTrainedTokenizerFast]:
    """An instruct's and a base's. Each word of `text` is one token, and others are spelt out."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = [word for word, _ in splitter.pre_tokenize_str(f"{text}\nsystem\nuser\nassistant")]
    filler = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))
    tokens = dict.fromkeys(chain(SPECIAL, sorted(splitter.alphabet()), words, islice(filler, size)))
    vocabulary = {token: i for i, token in enumerate(islice(tokens, size))}
    core = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    core.pre_tokenizer, core.decoder = splitter, decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return [
        PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, chat_template=template)
        for end, template in ((END_OF_TURN, TEMPLATE), (END_OF_TEXT, None))
    ]
