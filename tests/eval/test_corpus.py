import csv
import json
import tarfile

import pandas as pd
import pytest
import tiktoken

from conformative import UserError
from conformative_eval.commands.dataset import main
from conformative_eval.corpus.cleaning import clean_prompt, detokenise, opens_with_commentary
from conformative_eval.corpus.sources import read_pairs
from conformative_eval.models.tokens import Cutter
from tests.eval.fakes import write_jsonl

PAIRS = [
    ("[ WP ] A duel .", "One two three , four five six seven ."),
    ("[ EU ] A heist", "Nobody else told this one ."),
    ("[ wp ] A duel .", "My first post here ! <newline> Then a story begins ."),
    ("[ WP ] A duel .", "One two three , four five six seven ."),
    ("[ WP ] A duel .", "Too short"),
    ("[ WP ] A rude one", "It goes on a while ."),
    ("A duel . [ WP ]", "`` Go , '' she said . <newline> <newline> He did n't ."),
    ("[ WP ] A duel .", "A third fine story ."),
]
FRAME = pd.DataFrame(PAIRS, columns=["prompt", "story"])


@pytest.mark.parametrize(
    ("raw", "clean"),
    [
        ("`` I ca n't , '' he said ( twice ) .", '"I can\'t," he said (twice).'),
        ("a . <newline> <newline> <newline> b", "a.\n\nb"),
        ("a. \n \n It 's $ 5 , or 3 % ... .", "a.\n\nIt's $5, or 3%...."),
        ("\u201c I \u2019 m gon na go ! \u201d", "\u201cI\u2019m gonna go!\u201d"),
        ("*Not now . * the dogs ' bowls & amp ; mine", "*Not now.* the dogs' bowls & mine"),
        ("In the '80s a .45 cost 2 * 3.", "In the '80s a .45 cost 2 * 3."),
    ],
)
def test_detokenise(raw, clean):
    assert detokenise(raw) == detokenise(clean) == clean


def test_only_tags_leave_a_prompt():
    assert clean_prompt("[ WP ] [ TT ] You are [ redacted ] .\n") == "You are [redacted]."
    for tags in ("[ WP/EU ]", "[wp / cw]", "(WP+XY)", "[WP, EU, TT]", "[XY][ZZ]", "[ WP & NSFW ]"):
        assert clean_prompt(f"{tags} Pick [ A/B ] .") == "Pick [A/B]."
    assert clean_prompt("Ask the ( UK/US ) envoy . [ WP/TT ]") == "Ask the (UK/US) envoy."


def test_commentary():
    remarks = ["Feedback welcome.", "(First time posting!)", "Edit: typos", "Love this prompt."]
    stories = ["The first time I saw her.", '"Any feedback?" he asked.', "I'm sorry I'm late, Mum."]
    assert [text for text in remarks + stories if opens_with_commentary(text)] == remarks


def test_no_cut_falls_inside_a_character(monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)}
    by_byte = tiktoken.Encoding(
        "bytes", pat_str=r"\s*\S+", mergeable_ranks=ranks, special_tokens={}
    )
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: by_byte)
    text = "a \N{OTTER}\N{OTTER} b"
    assert [Cutter().cut(text, n) for n in (2, 5, 6)] == ["a", "a", "a \N{OTTER}"]
    cutter = Cutter("HuggingFaceTB/SmolLM2-135M-Instruct")
    cuts = [cutter.cut(text, n) for n in range(1, 12)]
    assert set(cuts) == {"a", text[:3], text[:4], text}
    assert cuts.count("a") > 1


@pytest.fixture
def sources(tmp_path):
    folder = tmp_path / "writingPrompts"
    folder.mkdir()
    for suffix, lines in zip(("source", "target"), zip(*PAIRS, strict=True), strict=True):
        (folder / f"train.wp_{suffix}").write_text("\n".join(lines) + "\n")
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    with (tmp_path / "all.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Prompt", "Story"), *PAIRS])
    write_jsonl(tmp_path / "all.jsonl", [{"prompt": p, "story": s} for p, s in PAIRS])
    FRAME.rename(columns={"story": "response"}).to_parquet(tmp_path / "all.parquet")
    (tmp_path / "exclude.txt").write_text("RUDE\ndue\n")
    return tmp_path


@pytest.mark.parametrize(
    "source",
    [
        "writingPrompts",
        "writingPrompts/train.wp_target",
        "all.tar.gz",
        "all.csv",
        "all.jsonl",
        "all.parquet",
    ],
)
def test_every_source_gives_the_same_corpus(sources, source, word_tokenizer, capsys, monkeypatch):
    monkeypatch.chdir(sources)
    sizes = ["--stories", "2", "--incipit-tokens", "2", "--max-tokens", "3"]
    main(
        [
            source,
            "--out",
            "c.jsonl",
            "--exclude",
            "exclude.txt",
            "--tokenizer",
            word_tokenizer,
            *sizes,
        ]
    )
    rows = [
        tuple(json.loads(line).values()) for line in (sources / "c.jsonl").read_text().splitlines()
    ]
    assert rows == [
        ("A duel.", "One two", "One two three, four five", "One two three, four five six seven."),
        ("A duel.", '"Go," she', *['"Go," she said.\n\nHe didn\'t.'] * 2),
    ]
    printed = capsys.readouterr().out
    assert printed.count(" 1: ") == 6  # one story for each reason
    assert "exclusion 'due'" in printed


def test_hub_data_set_is_streamed(monkeypatch):
    import datasets

    def load(name, subset, streaming):
        assert (name, subset, streaming) == ("someone/stories", None, True)
        return {"validation": datasets.Dataset.from_pandas(FRAME)}

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert list(read_pairs("someone/stories", "valid")) == PAIRS


def test_a_missing_story_is_counted_and_a_phrase_needs_no_spaces(tmp_path, word_tokenizer, capsys):
    rows = [("写鬼故事", "a b c"), ("写童话", float("nan")), ("写童话", "d e f")]
    source = write_jsonl(tmp_path / "s.jsonl", [{"idea": p, "tale": s} for p, s in rows])
    (tmp_path / "not.txt").write_text("鬼故事\n", "utf-8")
    flags = "--stories 1 --incipit-tokens 1 --prompt-field idea --text-field tale"
    flags += f" --exclude {tmp_path}/not.txt"
    main(
        [str(source), f"--out={tmp_path}/c.jsonl", f"--tokenizer={word_tokenizer}", *flags.split()]
    )
    assert json.loads((tmp_path / "c.jsonl").read_bytes())["story"] == "d e f"
    assert "1: missing" in capsys.readouterr().out


def test_bad_sources_are_named_and_nothing_is_lost(sources, word_tokenizer):
    (sources / "writingPrompts/train.wp_target").write_text("only one\n")
    (sources / "cut.tar.gz").write_bytes((sources / "all.tar.gz").read_bytes()[:200])
    out = sources / "all.jsonl"
    before = out.read_text()
    problems = {
        "writingPrompts": "has a line 2",
        "cut.tar.gz": "damaged",
        "all.csv": "the most is 2",
        "all.jsonl": "is the source",
    }
    for source, message in problems.items():
        with pytest.raises(UserError, match=message):
            main(
                [
                    str(sources / source),
                    "--out",
                    str(out),
                    "--tokenizer",
                    word_tokenizer,
                    "--incipit-tokens",
                    "4",
                ]
            )
    assert out.read_text() == before
