"""With `base_context: "plain"` the base reads no chat markers, whether tokens or plain text."""

import re
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from conformative_server.pair.markers import marker_positions
from conformative_server.pair.vocabulary import read_vocabulary
from tests.server.engine.engines import TOLERANCE, chat, engine, request, worst_error
from tests.server.oracle import Oracle
from tests.server.tiny import BASE, write_model

# What opens and what closes a turn, and which of that has a token of its own.
FORMATS = {
    "Gemma 2": ("<start_of_turn>ROLE\n", "<end_of_turn>\n", ["<start_of_turn>", "<end_of_turn>"]),
    "Llama 3.1": (
        "<|start_header_id|>ROLE<|end_header_id|>\n\n",
        "<|eot_id|>",
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    ),
    "Mistral v0.3": ("[INST] ", "[/INST]", ["[INST]", "[/INST]"]),
    "Mistral v0.2": ("[INST] ", " [/INST]", []),
    "OLMo": ("<|ROLE|>\n", "\n", []),
    "Qwen2.5": ("<|im_start|>ROLE\n", "<|im_end|>\n", ["<|im_start|>", "<|im_end|>"]),
}


@pytest.mark.parametrize("family", FORMATS)
def test_only_the_words_of_a_chat_are_left(family):
    opening, closing, special = FORMATS[family]
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.add_tokens(special, special_tokens=True)
    turn = opening.replace("ROLE", "{{ m.role }}") + "{{ m.content }}" + closing
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    vocabulary = read_vocabulary(
        tokenizer, tokenizer, base_width=len(tokenizer), stop_ids=[0], base_stop_ids=[0]
    )
    turns = {"system": "Be brief", "user": "Mind the <b> tag", "assistant": "Done"}
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    ids = tokenizer.apply_chat_template(messages, return_dict=False)

    pieces, markers = tokenizer.convert_ids_to_tokens(ids), vocabulary.text_markers
    hidden = marker_positions(pieces, markers) if markers else []
    left = [i for n, i in enumerate(ids) if n not in hidden and i not in vocabulary.marker_ids]
    read = tokenizer.decode(left)
    for role, text in turns.items():
        assert text in read
        read = read.replace(text, "").replace(role, "")
    assert not read.strip()


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    """A tiny pair with OLMo 2's own tokenizer and template."""
    tokenizer = AutoTokenizer.from_pretrained("allenai/OLMo-2-0425-1B-Instruct")
    tokenizer.chat_template += "{# <think> #}"  # OLMo 3 reasons between tags in plain text.
    shape = {"vocab_size": 100_352, "stop_id": tokenizer.eos_token_id}
    pair = [
        write_model(tmp_path_factory.mktemp("model"), "olmo2", tokenizer, seed=seed, **shape)
        for seed in (1, 2)
    ]
    special = tuple(i for i, token in tokenizer.added_tokens_decoder.items() if token.special)
    markers = "<|system|>", "<|user|>", "<|assistant|>"
    return Oracle(*pair, special, markers, text_spans={"<think>": "</think>"})


@pytest.fixture(scope="module")
def llm(oracle):
    limits = {"max_num_batched_tokens": 20, "max_num_seqs": 4, "block_size": 32}
    with engine(oracle.instruct, oracle.base, **limits) as llm:
        yield llm


def test_olmo_2(llm, oracle):
    assert worst_error(llm, oracle, [{}, {"base_context": "same"}, {"gamma": 0.0}]) < TOLERANCE
    reads_markers = Oracle(oracle.instruct, oracle.base, oracle.control_ids)
    assert worst_error(llm, reads_markers, [{}]) > 100 * TOLERANCE


def test_mixing_starts_after_reasoning_whose_tags_are_plain_text(llm, oracle):
    """The prompt opens it and begins to close it, and one of the tokens allowed ends the tag."""
    allowed = [oracle.tokenizer.encode(text)[0] for text in (">", ">\n\n", " a", " b")]
    case = {"gamma": 0.0, "allowed_token_ids": allowed, "truncate": False, "temperature": 2.0}
    prompts = [chat(llm) + text for text in ["<think>So", *["<think>So.</think"] * 5]]
    assert worst_error(llm, oracle, [case] * 6, prompts) < TOLERANCE
    for spans in {}, {"<think>": "never"}:
        wrong = replace(oracle, text_spans=spans)
        assert worst_error(llm, wrong, [case] * 5, prompts[1:]) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("start", "end"),
    [("<|channel>", "<channel|>"), ("<|open|>think<|sep|>", "<|close|>think<|sep|>")],
)
def test_a_channel_is_reasoning_until_it_closes(start, end):
    from conformative_server.engine.reasoning import markers_in_use

    tokenizer = AutoTokenizer.from_pretrained(BASE)
    assert markers_in_use(tokenizer) == {}
    tokenizer.add_tokens(re.findall("<.*?>", start + end), special_tokens=True)
    tokenizer.chat_template = start
    ids = {"base_width": len(tokenizer), "stop_ids": [0], "base_stop_ids": [0]}
    spans = read_vocabulary(tokenizer, tokenizer, reasoning=markers_in_use(tokenizer), **ids).spans
    texts = "Hi", f"{start}thought\nHm", f"{start}Hm{end}So", f"{start}Hm<|im_end|>"
    assert [spans.after(tokenizer.encode(text)) % 2 for text in texts] == [0, 1, 0, 0]


def test_mistrals_reasoning_and_tool_calls_are_found():
    from conformative_server.engine.reasoning import markers_in_use

    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.add_tokens(["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    ids = {"base_width": len(tokenizer), "stop_ids": [0], "base_stop_ids": [0]}
    spans = read_vocabulary(tokenizer, tokenizer, reasoning=markers_in_use(tokenizer), **ids).spans
    texts = "[THINK]Hm", "[THINK]Hm[/THINK]So", "[TOOL_CALLS]f[ARGS]{"
    assert [spans.after(tokenizer.encode(text)) % 2 for text in texts] == [1, 0, 1]


def test_a_block_that_ends_in_half_a_marker_is_not_shared_with_other_text(llm, oracle):
    marked, plain = (oracle.tokenizer.encode(" a" * 30 + end) for end in ("<|user|>", "<|other"))
    assert marked[:32] == plain[:32]
    for ids in marked, plain, marked:
        assert worst_error(llm, oracle, [{}], [{"prompt_token_ids": ids}]) < TOLERANCE


def test_a_second_turn_hits_the_cache(llm):
    params = request(max_tokens=40, ignore_eos=True)
    (first,) = llm.generate(chat(llm), params, use_tqdm=False)
    history = [*first.prompt_token_ids, *first.outputs[0].token_ids]
    ids = history + llm.get_tokenizer().encode("<|user|>\nGo on")
    (second,) = llm.generate({"prompt_token_ids": ids}, request(), use_tqdm=False)
    assert second.num_cached_tokens == (len(history) - 1) // 32 * 32
