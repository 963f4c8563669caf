import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx
from scipy.stats import ttest_rel

from conformative import UserError
from conformative.options import Options
from conformative_eval.commands.run import main
from conformative_eval.study import servers
from conformative_eval.study.inputs import read_inputs
from conformative_eval.study.loading import load_study, preset_names
from tests.client.fake import error
from tests.eval.fakes import prose, write_jsonl

ROOT = Path(__file__).parents[2]
STUDY = """
extends = "paper"
pair = {{ instruct = "org/instruct", base = "org/base" }}
data = {{ path = "corpus.jsonl", tokenizer = "{}" }}
sampling.max_tokens = 8
scoring.entropy_rank = 2
"""
LEXICAL = ("--metrics", "vendi_ngram")


def respond(body):
    vocabulary = {"pair:base": 200, "pair": 12, "pair:instruct": 4}[body["model"]]
    return " " + prose(body["seed"], vocabulary, length=8)


class Folder:
    def __init__(self, path, fake):
        self.path, self.fake, self.out = path, fake, path / "out"

    def add(self, lines):
        with (self.path / "study.toml").open("a") as file:
            print(lines, file=file)

    def run(self, *flags, own_server=False):
        url = [] if own_server else ["--url", self.fake.url]
        main(
            [str(self.path / "study.toml"), "--out", str(self.out), *url, *self.fake.flags, *flags]
        )

    @property
    def report(self):
        return json.loads((self.out / "report.json").read_text())


@pytest.fixture
def study(tmp_path, fake, word_tokenizer):
    rows = [
        {"prompt": f"p{p}", "incipit": f"i{i}", "story": f"i{i} {prose(p * 9 + i, length=40)}"}
        for p in range(4)
        for i in range(5)
    ]
    write_jsonl(tmp_path / "corpus.jsonl", rows)
    fake.respond = respond
    folder = Folder(tmp_path, fake)
    folder.add(STUDY.format(word_tokenizer))
    return folder


def test_the_papers_study_from_prompts_to_report(study, capsys):
    study.run()
    first = {
        (b["model"], "messages" in b): b
        for b in study.fake.bodies
        if "i0" in str(b) and "p0" in str(b)
    }
    assert len(study.fake.bodies) == 4 * 20 and len(first) == 4
    assert (
        first["pair:base", False]["prompt"] == "Writing prompt: p0\n\nThe story is as follows: i0"
    )
    assert first["pair", True]["control_tokens"] == "mix"

    report = study.report
    sets = report["scores"]["sets"]
    assert sets["human"]["length"]["value"] == sets["base"]["length"]["value"] == 9
    assert sets["human"]["precision"]["value"] is None
    assert 0 < sets["base"]["mauve"]["value"] <= 1
    base, mixed, chat = (
        sets[arm]["vendi_ngram"] for arm in ("base", "conformative", "instruct-chat")
    )
    test = report["experiments"]["conformative"]["diversity"][0]["test"]
    by_prompt = (list(measure["per_prompt"].values()) for measure in (mixed, chat))
    assert test["p_one_tailed"] == approx(ttest_rel(*by_prompt, alternative="greater").pvalue)
    assert test["p_two_sided"] <= test["p_holm"] <= 3 * test["p_two_sided"]
    share = (mixed["value"] - chat["value"]) / (base["value"] - chat["value"])
    assert report["gap_closed"]["conformative"]["vendi_ngram"]["value"] == approx(share)
    figures = {path.name for path in (study.out / "figures").iterdir()}
    stems = ("gap", "gap-differences", "conformative", "conformative-differences")
    assert figures == {f"{stem}.{suffix}" for stem in stems for suffix in ("png", "pdf")}
    assert "conformative > instruct-chat" in capsys.readouterr().out


def test_it_resumes_and_scores_without_a_server(study, monkeypatch):
    study.run("--only", "generate", "--arms", "base,instruct-chat")
    assert not (study.out / "report.json").exists()
    study.run("--only", "score", *LEXICAL)
    assert list(study.report["experiments"]) == ["gap"]
    assert "instruct-comp is left out" in study.report["scores"]["notes"][0]
    study.run("--only", "generate")
    assert len(study.fake.bodies) == 4 * 20
    monkeypatch.setattr(servers, "SERVE", ("false",))
    study.run(*LEXICAL, own_server=True)
    assert len(study.report["settings"]) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("arms.conformative.gamma = 0.2", "gamma was 0.5, now 0.2"),
        ('arms.conformative.model = "instruct"', 'model was "pair"'),
        ('arms.conformative.base = "org/other"', "the base model is org/base"),
    ],
)
def test_a_finished_arm_is_never_scored_under_other_settings(study, change, message):
    study.run("--only", "generate")
    study.add(change)
    with pytest.raises(UserError, match=message):
        study.run("--only", "score")


def test_a_url_with_another_model_is_refused(study):
    study.add('arms.base.instruct = "org/other"')
    with pytest.raises(UserError, match="the study asks for org/other"):
        study.run()
    assert not study.fake.bodies


def test_a_failed_sample_is_reported_and_not_scored(study):
    study.fake.script = [error(400)]
    with pytest.raises(UserError, match="1 of 20 samples are missing"):
        study.run(*LEXICAL)
    assert study.report["scores"]["group_size"] == 4
    assert "base: samples that failed" in study.report["scores"]["notes"][0]


def test_an_arm_that_the_server_refuses_stops_the_study(study):
    study.fake.respond = lambda body: error(400, "no such option")
    with pytest.raises(UserError, match="no such option"):
        study.run()
    assert len(study.fake.bodies) == 20


def test_seeds_new_options_and_prompts_alone(study):
    (study.path / "prompts.txt").write_text("a\nb\nc\n")
    study.add("arms.new.extra_body.typical_p = 0.5")
    flags = ["--data", str(study.path / "prompts.txt"), "--seeds", "1", "2", "--arms", "new"]
    toml = study.path / "study.toml"
    toml.write_text(toml.read_text().replace("data = {", "data = { n = 4,"))
    study.run(*flags)
    assert len({body["seed"] for body in study.fake.bodies if body["typical_p"] == 0.5}) == 24
    measures = study.report["scores"]["sets"]["new"]
    assert measures["vendi_ngram"]["spread"] > 0 and measures["ended"]["value"] == 1
    assert measures["recall"]["reason"] == "there are no human references"


def test_an_option_replaces_its_other_spelling(study):
    study.add('arms.a.top_k = 4\narms.conformative.extra_body.control_tokens = "keep"')
    study.add("arms.instruct-chat.extra_body.top_k = 5")
    study.run("--only", "generate", "--arms", "a,conformative,instruct-chat")
    sent = {(body["top_k"], body.get("control_tokens")) for body in study.fake.bodies}
    assert sent == {(4, None), (0, "keep"), (5, None)}


def test_conversations_that_end_alike_keep_their_own_texts_and_references(study):
    rows = [
        {"system": who, "question": "Speak.", "story": f"{who} {n}"}
        for who in ("crow", "mole")
        for n in range(2)
    ]
    rows.append(rows[0] | {"story": float("nan")})
    path = write_jsonl(study.path / "chats.jsonl", rows)
    study.run("--data", str(path), "--arms", "instruct-chat", "--metrics", "length,precision")
    scores = study.report["scores"]
    assert scores["num_prompts"] == 2
    assert not [note for note in scores["notes"] if "other prompts" in note]
    assert [story.text for story in read_inputs(path).stories] == [row["story"] for row in rows[:4]]


def test_a_folder_of_format_1_resumes_and_hides_no_sample(fake, tmp_path):
    old = Folder(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "old"), fake)
    fake.cards = [
        json.loads((old.out / f"arms/{arm}/seed-0/manifest.json").read_text())["model"]
        for arm in ("mixed", "whole")
    ]
    old.run("-n", "3")
    assert (len(fake.bodies), old.report["scores"]["group_size"]) == (9, 3)
    old.run()
    assert (len(fake.bodies), old.report["scores"]["group_size"]) == (9, 2)
    assert (
        "past the first 2 of a row, which a larger -n would score: 3"
        in old.report["scores"]["notes"][0]
    )


def test_a_data_sets_name_is_no_path_beside_the_study(study):
    study.add('arms.theirs.file = "org/stories:long"')
    assert load_study(str(study.path / "study.toml")).arms["theirs"].file == "org/stories:long"


@pytest.mark.parametrize(
    ("arm", "exposed"),
    [
        ("{}", False),
        ('{ model = "instruct" }', False),
        ('{ model = "base", format = "completion" }', True),
        ('{ model = "pair:base", format = "completion" }', True),
        ('{ base_prompt = "Once" }', True),
        ("{ extra_body.vllm_xargs.base_only = 1 }", True),
    ],
)
def test_the_base_is_exposed_only_for_an_arm_that_reads_it(study, fake_serve, arm, exposed):
    study.add(f"arms.a = {arm}")
    study.run("--only", "generate", "--arms", "a", own_server=True)
    assert ("--expose-base" in (study.out / "server.log").read_text()) == exposed


def test_it_starts_one_server_and_stops_it(study, fake_serve, monkeypatch):
    study.run("--only", "generate", "--serve=--dtype float32", own_server=True)
    pid, _, arguments = (study.out / "server.log").read_text().partition(" ")
    assert arguments.startswith("org/instruct --base org/base")
    assert "--dtype float32 --expose-base --host 127.0.0.1" in arguments
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)

    study.add('arms.int8.serve = ["--base-quantization", "int8"]')
    with pytest.raises(UserError, match="int8 needs a server of its own"):
        study.run()
    study.run("--only", "generate", own_server=True)
    assert "1024 --base-quantization int8 --host" in (study.out / "server.log").read_text()

    monkeypatch.setattr(servers, "SERVE", (sys.executable, "-c", "exit('no such model')"))
    with pytest.raises(UserError, match="did not start: no such model"):
        study.run("--seeds", "5", own_server=True)


def test_max_tokens_replaces_the_studys(study):
    study.run("--only", "generate", "--arms", "base", "--max-tokens", "5")
    assert {body["max_tokens"] for body in study.fake.bodies} == {5}


def test_an_embedder_that_is_out_of_reach_stops_the_study_and_another_is_named(study):
    with pytest.raises(UserError, match=r"config.json(.|\n)*--embedder, such as .*all-MiniLM"):
        study.run("--embedder-url", "", "--embedder", str(study.path))
    assert not study.fake.bodies


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("sedes = [1]", "sedes: no such key"),
        ("arms.a.logprobs = true", "extra_body.logprobs"),
        ('arms.a.text_field = "x"', "text_field needs a file"),
        pytest.param(f"x = {'[' * 5000}", "not valid TOML", id="deep"),
        pytest.param(f"x = {'7' * 5000}", "not valid TOML", id="digits"),
        ("arms.a.gamma = 2", "arms.a: gamma: .* 1, got 2"),
        ('experiments.gap.comparisons = ["base > bsae"]', 'no arm "bsae"'),
        ('arms.a = { file = "x.csv", gamma = 0.1 }', "takes no other key"),
        ("[arms", "not valid TOML"),
    ],
)
def test_a_bad_study_is_named(study, lines, message):
    study.add(lines)
    with pytest.raises(UserError, match=message):
        study.run()


def test_every_preset_and_study_loads():
    studies = {name: load_study(name) for name in preset_names()}
    assert len(studies) == 18
    assert all("reconstruction" in s.description for name, s in studies.items() if name != "demo")
    stages = studies["stages-olmo2"]
    endings = [stages.pair_of(arm).instruct.rpartition("-")[2] for arm in stages.arms]
    assert endings == ["SFT", "SFT", "DPO", "Instruct"]
    for size, budget in [("135m", 500), ("360m", 48)]:
        ours = load_study(str(ROOT / f"studies/smollm2-{size}.toml"))
        assert ours.settings_of("default").max_tokens == budget


def test_the_demo_sets_the_mix_and_spread_against_plain_sampling():
    demo = load_study("demo")
    pairs = next(iter(demo.experiments.values())).pairs
    assert {second for _, second in pairs} == {"instruct"}
    rivals = [demo.settings_of(first) for first, _ in pairs]
    expected = [(None, 1), ("diverse", 1), ("instruct", 1.2)]
    assert [(rival.model, rival.temperature) for rival in rivals] == expected


def test_the_papers_arm_is_pinned_to_options_that_the_server_has():
    settings = load_study("conformative-llama3").settings_of("conformative")
    sent = {key: value for key, value in settings.options.items() if key in Options.model_fields}
    options = Options(gamma=settings.gamma, **sent)
    assert (options.gamma, options.control_tokens, options.base_context) == (0.5, "mix", "same")


@pytest.mark.extended
def test_demo_on_the_real_server(tmp_path):
    command = [sys.executable, "-m", "conformative", "run", "demo", "--out", tmp_path]
    subprocess.run(command, check=True)
    sets = json.loads((tmp_path / "report.json").read_text())["scores"]["sets"]
    assert sets["base"]["vendi_embedding"]["value"] > sets["instruct"]["vendi_embedding"]["value"]
    assert sets["conformative"]["mauve"]["reason"] == "there are no human references"
