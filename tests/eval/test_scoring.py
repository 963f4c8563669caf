import json
from unittest.mock import Mock

import numpy as np
import pytest
from pytest import approx

from conformative import UserError
from conformative_client import Server, generate
from conformative_eval import Scoring, Text, read_texts, score, vendi_embedding, vendi_ngram
from conformative_eval.commands.score import main
from conformative_eval.scoring import subject
from conformative_eval.scoring.design import match_lengths, num_words
from tests.eval.fakes import prose, vector, write_jsonl


def texts(sizes, **style):
    return [Text(p, prose(f"{p}{i}", **style)) for p, size in sizes.items() for i in range(size)]


def scored(fake, *sets, reference=(), **options):
    named = {str(number): texts for number, texts in enumerate(sets)}
    return score(named, reference, Scoring(**fake.embedder, **options))


def test_each_prompt_is_scored_alone(fake):
    samples = texts({"a": 5, "b": 5})
    measures = scored(fake, samples).sets["0"]
    first = [sample.text for sample in samples[:5]]
    assert measures["vendi_ngram"].per_prompt["a"] == approx(vendi_ngram(first))
    vectors = np.array([vector(text) for text in first])
    assert measures["vendi_embedding"].per_prompt["a"] == approx(vendi_embedding(vectors))
    cosines = vectors @ vector("a") / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vector("a"))
    assert measures["relevance"].per_prompt["a"] == approx(cosines.mean(), abs=1e-6)
    assert measures["precision"].reason == "there are no human references"
    assert measures["ended"].value is None


def test_a_groups_ngram_kernel_is_built_once(fake, monkeypatch):
    monkeypatch.setattr(subject, "ngram_kernel", spy := Mock(wraps=subject.ngram_kernel))
    twins = [*texts({"a": 3, "b": 2}), *texts({"b": 1})]
    measures = scored(fake, twins, metrics=("vendi_ngram", "near_duplicates")).sets["0"]
    assert measures["near_duplicates"].per_prompt == {"a": 0, "b": 1}
    assert spy.call_count == 2


def test_a_larger_set_gains_nothing_from_its_size(fake):
    small, large = (texts({"a": n, "b": n}, vocabulary=10**9) for n in (4, 30))
    scores = scored(fake, small, large + texts({"c": 9}))
    for metric, size in [("vendi_ngram", 4), ("corpus_vendi_ngram", 8)]:
        assert [measures[metric].value for measures in scores.sets.values()] == approx([size] * 2)
    assert "some set lacks them: 1" in scores.notes[0] and "uses 4 texts" in scores.notes[1]


def test_one_small_group_does_not_shrink_the_others(fake):
    scores = scored(fake, texts({"a": 20, "b": 21, "c": 2}))
    assert scores.group_size == 20
    assert list(scores.sets["0"]["vendi_ngram"].per_prompt) == ["a", "b"]


def test_one_sample_a_prompt_gives_corpus_scores(fake):
    measures = scored(fake, texts(dict.fromkeys("abcdef", 1), vocabulary=10**9)).sets["0"]
    assert "no prompt has two texts" in measures["vendi_ngram"].reason
    assert measures["corpus_vendi_ngram"].value == approx(6)


def test_empty_and_duplicate_texts_are_counted_and_never_nan(fake):
    samples = [Text("a", "the same again")] * 24 + [Text("a", " ")] * 8
    scores = scored(fake, samples, reference=samples)
    values = {name: measure.value for name, measure in scores.sets["0"].items()}
    assert (values["empty"], values["duplicates"]) == (0.25, approx(23 / 24))
    assert (values["vendi_ngram"], values["vendi_embedding"]) == approx((1, 1))
    assert values["truncated_entropy"] is values["mauve"] is None
    assert all(m.value is not None or m.reason for m in scores.sets["0"].values())
    with pytest.raises(UserError, match="every text is empty"):
        scored(fake, samples[-2:])


def test_a_narrow_model_has_precision_and_no_recall(fake):
    human = texts({"a": 30, "b": 30})
    narrow = [human[0]._replace(prompt=prompt) for prompt in "ab" * 30]
    scores = scored(fake, narrow, list(human), reference=human)
    narrow, faithful = (
        [s[m].value for m in ("precision", "recall", "mauve")] for s in scores.sets.values()
    )
    assert narrow[:2] == approx([1, 1 / 60]) and narrow[2] < 0.3
    assert faithful == approx([1, 1, 1])
    assert "MAUVE needs thousands" in scores.notes[-1]


def test_matched_sets_have_the_same_lengths():
    def of(*lengths):
        return [Text("a", prose(length, length=length)) for length in lengths]

    matched = match_lengths({"x": of(30, 2, 9), "y": of(5, 20, 12)})
    assert [list(map(num_words, texts)) for texts in matched.values()] == [[2, 9, 20]] * 2
    assert of(30)[0].text.startswith(matched["x"][2].text)


def test_command_reads_a_run_and_cuts_references(fake, tmp_path, capsys):
    generate(["a", "b"], tmp_path / "run", server=Server(url=fake.url), n=4, progress=False)
    rows = [{"prompt": t.prompt, "story": t.text} for t in texts({"a": 4, "b": 4}, length=99)]
    reference = write_jsonl(tmp_path / "human.jsonl", rows)
    main([str(tmp_path / "run"), "--reference", str(reference), "--json", *fake.flags])
    result = json.loads(capsys.readouterr().out)
    assert result["sets"][str(tmp_path / "run")]["ended"]["value"] == 1
    assert result["models"]["embedder"] == f"words at {fake.url}/v1"
    assert "12 words" in result["notes"][0]
    assert max(len(text.split()) for text in fake.embedded) == 12


def test_a_spreadsheet_reads_like_jsonl(tmp_path):
    table = tmp_path / "texts.csv"
    table.write_text('Export\nPrompt;Story\na;"x; y"\n\na;\n', encoding="utf-8-sig")
    assert read_texts(table) == [Text("a", "x; y"), Text("a", "")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "x"}, 'no "prompt" field'),
        ({"prompt": "a", "reply": "x"}, 'no "text" field'),
        ({"prompt": "", "text": "x"}, '"prompt" is empty'),
        ({"prompt": "a", "text": {"x": 1}}, '"text" must be text'),
        ({"prompt": "a", "response": "x", "Output": "y"}, "both .* --text-field"),
        ({"instruction": "a", "text": "x", "output": "y"}, "both .* --text-field"),
        ({"messages": [{"role": "user", "content": "a"}]}, 'no "text" field'),
        ({"prompt": "a", "outputs": ["x"], "finish_reasons": []}, ".* but 0 finish reasons"),
    ],
)
def test_bad_rows_are_named(tmp_path, row, message):
    with pytest.raises(UserError, match=f"t.jsonl:1: {message}"):
        read_texts(write_jsonl(tmp_path / "t.jsonl", [row]))


def test_too_many_texts_of_a_prompt_are_refused_at_once(fake):
    many = [Text("a", "b")] * 10_001
    with pytest.raises(UserError, match=r"at most 10,000 texts of a prompt.*--metrics"):
        scored(fake, many)
    assert not fake.embedded
    assert scored(fake, many, metrics=("vendi_embedding",)).sets["0"][
        "vendi_embedding"
    ].value == approx(1)


def test_lengths_cuts_and_windows_count_characters_where_there_are_no_spaces(fake):
    long, short = Text("a", "「猫」はPython 3が好き。"), Text("a", "น้ำใส")
    assert (num_words(long), num_words(short)) == (7, 4)
    matched = match_lengths({"x": [long] * 2, "y": [short] * 2})
    assert matched["x"][0].text == "「猫」はPython 3"
    scored(fake, [Text("a", "山川" * 10)], metrics=("relevance",), embedder_window=8)
    assert fake.embedded == ["a", "山川" * 4, "山川" * 4, "山川" * 2]


def test_unknown_metric_lists_the_known(fake):
    with pytest.raises(UserError, match=r'no metric "vendi".*vendi_ngram'):
        scored(fake, texts({"a": 2}), metrics=("vendi",))
