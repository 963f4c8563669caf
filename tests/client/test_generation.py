import pytest

from conformative import UserError
from conformative_client import IncompleteRun, Prompt, Run, Shard
from conformative_client.writer import lock
from tests.client.fake import error, pair_cards


def test_a_larger_n_adds_only_what_is_missing(sample, fake, out, tmp_path):
    sample(["a", "b"], n=2)
    before = (out / "samples.jsonl").read_bytes()
    sample(["a", "b"], n=2, concurrency=1)
    assert len(fake.bodies) == 4
    grown = sample(["a", "b"], n=5)
    assert (len(fake.bodies), grown.manifest.n) == (10, 5)
    assert (out / "samples.jsonl").read_bytes().startswith(before)
    at_once = sample(["a", "b"], tmp_path / "at-once", n=5, seed=grown.manifest.settings.seed)
    assert sorted(map(repr, grown.samples())) == sorted(map(repr, at_once.samples()))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"temperature": 0.7}, "temperature was 1.0, now 0.7"),
        ({"model": "pair:instruct"}, 'model was "pair", now "pair:instruct"'),
        ({"extra_body": {"top_k": 5}}, "top_k was unset, now 5"),
        ({"extra_body": {"top_p": None}}, "top_p was unset, now null"),
        ({"prompts": ["a", Prompt("b", incipit="It")]}, "the prompts' hash was"),
        ({"spread": 0.5}, "spread was unset, now 0.5"),
        ({"seed": -1}, r"seed was \d+, now -1"),
        ({"shard": Shard(1, 2)}, "shard was 1/1, now 1/2"),
    ],
)
def test_resume_refuses_a_change_and_names_it(sample, out, change, named):
    sample(["a", "b"])
    before = {file: file.read_bytes() for file in out.iterdir()}
    with pytest.raises(UserError, match=named):
        sample(**{"prompts": ["a", "b"], "n": 2, **change})
    assert {file: file.read_bytes() for file in out.iterdir()} == before


def test_resume_refuses_another_model_under_the_same_name(sample, fake):
    sample()
    fake.cards = pair_cards(base="org/other")
    with pytest.raises(UserError, match='base was "org/base", now "org/other"'):
        sample(n=2)


def test_the_servers_default_gamma_matters_only_when_it_is_used(sample, fake):
    sample()
    fake.cards = pair_cards(gamma=0.3)
    with pytest.raises(UserError, match=r"because gamma was 0.5, now 0.3\. "):
        sample(n=2)
    assert len(list(sample(n=2, gamma=0.5).samples())) == 2


def test_a_new_option_of_the_servers_matters_only_when_it_is_on(sample, fake):
    sample()
    settings = fake.cards[0]["conformative"]["settings"]
    settings["spread"] = 0.0
    assert len(list(sample(n=2).samples())) == 2
    settings["spread"] = 0.5
    with pytest.raises(UserError, match=r"server's spread was unset, now 0\.5"):
        sample(n=3)


def test_a_first_try_that_gave_nothing_does_not_tie_the_folder(sample, fake):
    fake.script = [error(400, "max_tokens is too large")]
    with pytest.raises(IncompleteRun):
        sample(max_tokens=10**6)
    assert sample().manifest.settings.max_tokens == 500


def test_shards_make_up_the_whole_job(sample, tmp_path):
    def lines(name, **options):
        run = sample(list("abcde"), tmp_path / name, n=2, seed=7, **options)
        return [repr(s) for s in run.samples()]

    parts = [lines(str(number), shard=Shard(number, 3)) for number in (1, 2, 3)]
    assert [len(part) for part in parts] == [4, 4, 2]
    assert sorted(line for part in parts for line in part) == sorted(lines("whole"))


def test_two_writers_cannot_share_a_folder(sample, fake, out):
    with lock(Run(out)), pytest.raises(UserError, match="another run is writing here"):
        sample()
    assert not fake.bodies


@pytest.mark.parametrize("name", ["samples.jsonl", "failures.jsonl", "manifest.json"])
def test_another_programs_file_is_left_alone(sample, out, name):
    out.mkdir()
    (out / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=name):
        sample()
    assert (out / name).read_text() == '{"mine": 1}'


def test_a_damaged_line_is_named(sample, out):
    sample(n=2)
    with (out / "samples.jsonl").open("a") as file:
        file.write("oops\n")
    with pytest.raises(UserError, match=r"samples\.jsonl:3: damaged"):
        sample(n=3)


def test_a_newer_format_is_refused(sample, out):
    sample()
    path = out / "manifest.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(UserError, match=r"newer version \(format_version"):
        sample()
