"""A server that throttles, stalls, breaks or is the wrong one."""

import threading
import time
from email.utils import formatdate

import httpx
import pytest

from conformative import UserError
from conformative_client import IncompleteRun, Prompt, Run
from conformative_client.replies import retry_after_s
from tests.client.fake import CUT_SHORT, DISCONNECT, DRIP, STALL, Reply, choice, error, story

TRANSIENT = {
    "408": error(408),
    "429": error(429),
    "500": error(500),
    "proxy page": Reply(502, b"<html>Bad gateway</html>"),
    "not a completion": Reply(200, {"choices": []}),
    "aborted": choice("abort", content="Half a sto"),
    "disconnect": DISCONNECT,
    "cut short": CUT_SHORT,
}


@pytest.mark.parametrize("fault", TRANSIENT)
def test_a_passing_fault_is_retried_in_sight(sample, fake, capsys, fault):
    fake.script = [TRANSIENT[fault]] * 2
    assert [s.text for s in sample().samples()] == [story(fake.bodies[0])]
    assert fake.bodies == [fake.bodies[0]] * 3
    shown = capsys.readouterr().err
    assert "retrying: " in shown
    assert "2 retried" in shown


@pytest.mark.parametrize("slow", [STALL, DRIP], ids=["stall", "drip"])
def test_the_timeout_holds_for_the_whole_reply(sample, fake, slow):
    fake.script = [slow, "Rain."]
    assert [s.text for s in sample(timeout_s=0.5).samples()] == ["Rain."]


def test_retries_are_bounded_and_back_off(sample, fake):
    fake.respond = lambda body: error(503, "overloaded")
    with pytest.raises(IncompleteRun, match=r"HTTP 503: overloaded \(tried 4 times\)"):
        sample(retries=3, backoff_s=0.04)
    assert len(fake.times) == 4
    assert fake.times[3] - fake.times[2] >= 0.75 * 4 * 0.04


def test_retry_after_is_honoured(sample, fake):
    fake.script = [error(429, retry_after=0.3)]
    sample()
    assert fake.times[1] - fake.times[0] >= 0.3


def test_retry_after_may_be_a_date_or_nonsense():
    def parsed(value):
        return retry_after_s(httpx.Response(429, headers={"Retry-After": value}))

    assert 50 < parsed(formatdate(time.time() + 60, usegmt=True)) <= 60
    assert parsed("soon") == 0


def test_a_pause_of_hours_stops_the_run(sample, fake):
    fake.script = [error(429, "quota spent", retry_after=7200)]
    with pytest.raises(IncompleteRun, match=r"quota spent \(try in 7200 s\)"):
        sample()


def test_a_short_queue_fails_no_sample(sample, fake):
    fake.capacity, fake.delay_s = 3, 0.01
    assert len(list(sample(n=60, concurrency=30, retries=1).samples())) == 60
    assert len(fake.bodies) > 60


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (error(400, "too long"), "HTTP 400: too long"),
        (choice(content=None), "no text"),
        (choice(content="", tokens=200), "no text"),
        (choice(content="\n", tokens=200), "no text"),
        (choice(content=""), "no text"),
        (Reply(400, b"[" * 100_000), "HTTP 400: [[["),
        (choice("length", content="<think>Hmm"), "Raise --max-tokens"),
        (choice("content_filter", content="Half"), "withheld"),
    ],
)
def test_a_failure_is_no_sample_and_the_next_run_retries_it(sample, fake, out, reply, cause):
    fake.respond = lambda body: reply if "bad" in str(body) else story(body)
    with pytest.raises(IncompleteRun, match="1 of 3 samples are missing"):
        sample(["a", "bad", "c"])
    assert sorted(s.prompt for s in Run(out).samples()) == ["a", "c"]
    (failure,) = Run(out).failures()
    assert (failure.prompt_id, cause in failure.error) == ("2", True)

    fake.respond = story
    run = sample(["a", "bad", "c"])
    assert sorted(s.prompt for s in run.samples()) == ["a", "bad", "c"]
    assert (len(fake.bodies), run.failures()) == (4, [])


def test_a_model_that_ends_its_turn_at_once_gives_a_sample(sample, fake):
    fake.script = [choice(content="", tokens=1)]
    assert [s.text for s in sample([Prompt("a", incipit="The end.")]).samples()] == ["The end."]


def test_a_long_stretch_of_failures_stops_one_run_but_not_the_next(sample, fake, out):
    fake.respond = lambda body: error(400) if "bad" in str(body) else story(body)
    prompts = ["bad"] * 60 + ["good"]
    with pytest.raises(IncompleteRun, match="50 prompts in a row failed"):
        sample(prompts, concurrency=1)
    with pytest.raises(IncompleteRun, match="60 of 61"):
        sample(prompts, concurrency=1)
    assert [s.prompt for s in Run(out).samples()] == ["good"]


def test_a_wrong_url_key_or_model_fails_before_any_sample(sample, fake, out):
    with pytest.raises(UserError, match=r"HTTP 404.*Check --url"):
        sample(url=f"{fake.url}/api")
    with pytest.raises(UserError, match=r'no model "gpt".*pair, pair:instruct'):
        sample(model="gpt")
    fake.key = "secret"
    with pytest.raises(UserError, match=r"HTTP 401.*VLLM_API_KEY"):
        sample()
    fake.stop()
    with pytest.raises(UserError, match=r"cannot connect.*--wait"):
        sample()
    assert not fake.bodies
    assert not out.exists()


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_any_usual_form_of_the_url_works(sample, fake, path):
    sample(url=f"127.0.0.1:{fake.port}{path}")
    assert fake.paths == ["/v1/chat/completions"]


def test_the_key_is_sent_but_never_stored_or_shown(sample, fake, out, monkeypatch, capsys):
    fake.key = "sk-very-secret"
    monkeypatch.setenv("OTHER_KEY", fake.key)
    fake.script = [error(400, f"no credit on {fake.key}")]
    with pytest.raises(IncompleteRun, match=r"no credit on \[key\]"):
        sample(n=2, api_key_env="OTHER_KEY")
    assert len(list(Run(out).samples())) == 1
    assert fake.key not in "".join([*(f.read_text() for f in out.iterdir()), *capsys.readouterr()])


def test_wait_outlasts_a_server_that_is_starting(sample, fake):
    fake.stop()
    starter = threading.Timer(0.3, fake.start)
    starter.start()
    assert len(list(sample(wait_s=30).samples())) == 1
    starter.join()
