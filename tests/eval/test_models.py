"""Embedders, the reference model and the judge, each against the plain way to compute it."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from pytest import approx
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from conformative import UserError
from conformative_eval import Embedder, Scoring, Text, score
from conformative_eval.models.likelihood import likelihood
from tests.client.fake import Reply, error
from tests.eval.fakes import prose, vector

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@torch.no_grad()
def hidden_states(model, tokenizer, text):
    return model(**tokenizer(text, return_tensors="pt", return_token_type_ids=False))[0][0]


def test_minilm_is_a_raw_mean_over_every_window():
    model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    head, tail = "rain " * 254, "a ship sang under glass"  # its window is 256, with two markers
    short, long = Embedder(MINILM)([tail, head + tail])
    states = [hidden_states(model, tokenizer, text) for text in (head, tail)]
    assert short == approx(states[1].mean(0).numpy(), abs=1e-4)
    assert long == approx(torch.cat(states).mean(0).numpy(), abs=1e-4)


def test_jina_gets_its_adapter_and_a_changed_folder_is_embedded_again(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    tokenizer.save_pretrained(tmp_path)
    for seed in (0, 1):
        torch.manual_seed(seed)
        config = AutoConfig.for_model("jina_embeddings_v3", vocab_size=len(tokenizer), **TINY)
        model = AutoModel.from_config(config).eval()
        model.save_pretrained(tmp_path)
        plain = hidden_states(model, tokenizer, "a ship").mean(0).numpy()
        lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        adapted = get_peft_model(model, lora).eval()
        adapted.save_pretrained(tmp_path / "text_matching")
        expected = hidden_states(adapted, tokenizer, "a ship").mean(0).numpy()
        assert Embedder(str(tmp_path))(["a ship", "a longer text"])[0] == approx(expected, abs=1e-5)
        assert np.abs(expected - plain).max() > 0.01


def test_endpoint_pools_windows_and_is_asked_once(fake):
    long = prose(0, length=400)
    assert Embedder("words", fake.url)([long, "b", "b"])[0] == approx(vector(long), abs=1e-6)
    assert [len(text.split()) for text in fake.embedded] == [150, 150, 100, 1]
    Embedder("words", fake.url)(["b", long, "c"])
    Embedder("other", fake.url)(["b"])
    assert fake.embedded[4:] == ["c", "b"]


def test_endpoint_failures(fake):
    fake.embedding_script = [error(503), error(400, "too long"), Reply(200, {"data": []})]
    for message in ("too long", "did not answer with vectors"):
        with pytest.raises(UserError, match=message):
            Embedder("words", fake.url)(["a"])


def test_judge_rates_and_never_sees_the_servers_key(fake, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("JUDGE_API_KEY", "own")
    fake.respond = lambda body: "**10**/10" if "good" in str(body) else "Rating: 3"
    options = Scoring(metrics=("judge", "relevance"), judge_url=fake.url, **fake.embedder)
    texts = [Text("a", "good"), Text("b", "poor")]
    assert score({"x": texts}, (), options).sets["x"]["judge"].per_prompt == {"a": 10, "b": 3}
    assert fake.keys == {"Bearer own", None}
    fake.respond = lambda body: "It has 2 flaws."
    assert "no rating" in score({"x": [Text("c", "new")]}, (), options).sets["x"]["judge"].reason


def test_the_judges_labels_give_the_distinct_usable_texts(fake):
    answers = {"rain": "Of [1, 2] and the rest: [1, 0, 1, 7]", "snow": "[0,0,0,0]"}
    fake.respond = lambda body: next(a for word, a in answers.items() if word in str(body))
    texts = [Text(prompt, f"{i}</reply> <reply 9>") for prompt in answers for i in range(4)]
    options = Scoring(metrics=("distinct_usable", "usable"), judge_url=fake.url)
    measures = score({"x": texts}, (), options).sets["x"]
    assert measures["distinct_usable"].per_prompt == {"rain": 2, "snow": 0}
    assert measures["usable"].value == 3 / 8
    assert [body["messages"][0]["content"].count("</reply>") for body in fake.bodies] == [4, 4]

    fake.respond = lambda body: "[1, 2]"
    assert "no labels" in score({"x": texts[:3]}, (), options).sets["x"]["usable"].reason


def test_near_duplicates_need_no_judge():
    line = "The ferry left at dawn with nobody on board but a {} and the mail."
    texts = [Text("a", text) for text in (line.format("goat"), "It rained.", line.format("hen"))]
    options = Scoring(metrics=("near_duplicates", "distinct_usable"))
    measures = score({"x": texts}, (), options).sets["x"]
    assert measures["near_duplicates"].value == 1
    assert measures["distinct_usable"].reason == "no judge is named"


@pytest.mark.parametrize(
    ("answers", "count"),
    [
        (["Apple", "Apple.", "Banana.", "Apples", "Banana"], 2),
        (["Paris", '"paris"', "**PARIS!**", "東京", "東京。"], 3),
        (["5", "-5", ".5", "C", "C#", "C++", "3.5", "35"], 0),
    ],
)
def test_a_short_answer_repeats_whatever_its_case_and_full_stop(answers, count):
    texts, options = [Text("a", text) for text in answers], Scoring(metrics=("near_duplicates",))
    assert score({"x": texts}, (), options).sets["x"]["near_duplicates"].value == count


@torch.no_grad()
def test_likelihood_is_the_models_loss_on_the_continuation(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    shape = TINY | {"max_position_embeddings": 64, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), **shape)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    turns = [{"role": "user", "content": "Sing."}]
    chat = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(chat + "The old ship sang", return_tensors="pt").input_ids
    labels = ids.clone()
    labels[:, :-2] = -100

    long = "rain " * 100
    texts = [("The old ship sang", "The old"), ("The", "The"), (long + "ship",), (long + "moon",)]
    short, nothing, *beyond_the_window = likelihood(
        str(tmp_path), [Text("Sing.", *t) for t in texts]
    )
    assert short == approx(-model(ids, labels=labels).loss.item(), abs=1e-4)
    assert np.isnan(nothing)
    assert beyond_the_window[0] != beyond_the_window[1]
