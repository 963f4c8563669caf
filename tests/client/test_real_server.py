"""The client against `conformative serve`, on a tiny pair whose tokenizer adds a BOS token."""

import httpx
import pytest

from benchmarks.harness import Server
from conformative import UserError
from conformative_client import IncompleteRun, Prompt, Run

pytestmark = pytest.mark.extended

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
RAIN = Prompt("Rain", incipit="It fell")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    from transformers import AutoTokenizer

    from tests.server.tiny import tiny_pair

    instruct, base = tiny_pair(tmp_path_factory.mktemp("pair"))
    tokenizer = AutoTokenizer.from_pretrained(instruct)
    tokenizer.add_bos_token, tokenizer.chat_template = True, TEMPLATE
    tokenizer.save_pretrained(instruct)
    return instruct, base, AutoTokenizer.from_pretrained(instruct)


def serving(instruct, base):
    flags = "--served-model-name pair --expose-base --dtype float32 --enforce-eager"
    return Server(instruct, "--base", base, *flags.split())


class TestOneServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def url(pair):
        with serving(*pair[:2]) as server:
            yield server.url

    @pytest.mark.parametrize(
        ("format_", "text"),
        [("chat", "user: Rain<|im_end|>assistant: It fell"), ("completion", "Rain\n\nIt fell")],
    )
    def test_an_incipit_is_continued_after_one_bos(self, sample, url, pair, format_, text):
        tokenizer = pair[2]
        ids = tokenizer.encode(text)
        assert (ids[0], ids.count(tokenizer.bos_token_id)) == (tokenizer.bos_token_id, 1)
        (stored,) = sample([RAIN], url=url, format=format_, gamma=0.3, max_tokens=8).samples()
        body = {"prompt": ids, "gamma": 0.3, "top_p": 0.95, "max_tokens": 8, "seed": stored.seed}
        expected = httpx.post(f"{url}/v1/completions", json=body, timeout=60).json()
        assert stored.prompt_tokens == len(ids)
        assert stored.text == "It fell" + expected["choices"][0]["text"]

    def test_a_resumed_run_equals_one_made_at_once(self, sample, url, tmp_path):
        def texts(name, n):
            run = sample([RAIN], tmp_path / name, url=url, n=n, max_tokens=8, concurrency=1, seed=0)
            return [stored.text for stored in run.samples()]

        assert len(texts("resumed", 2)) == 2
        assert len(set(resumed := texts("resumed", 4))) == 4
        assert resumed == texts("at once", 4)

    def test_each_model_name_gets_its_own_gamma(self, sample, url, tmp_path):
        runs = [
            sample([RAIN], tmp_path / name, url=url, model=name, format="completion", max_tokens=8)
            for name in ("pair", "pair:instruct", "pair:base")
        ]
        assert [run.manifest.settings.gamma for run in runs[:2]] == [0.5, 1]
        assert len({stored.text for run in runs for stored in run.samples()}) == 3

    def test_a_prompt_that_is_too_long_is_a_recorded_failure(self, sample, url, out):
        with pytest.raises(IncompleteRun, match=r"1 of 2 samples .*HTTP 400.*512"):
            sample(["Rain", "rain " * 600], url=url, max_tokens=4)
        assert [failure.prompt_id for failure in Run(out).failures()] == ["2"]


def test_resume_refuses_a_server_with_another_base(sample, pair):
    instruct, base, _ = pair
    with serving(instruct, base) as server:
        sample(url=server.url, max_tokens=4)
    with serving(instruct, instruct) as server, pytest.raises(UserError, match="server's base was"):
        sample(url=server.url, max_tokens=4, n=2)
