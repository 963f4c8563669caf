"""What is sent, and what is stored of the reply."""

import asyncio
import json
from collections import Counter

import pytest

from conformative import UserError
from conformative.options import Options
from conformative_client import Prompt, Server, Settings, agenerate
from tests.client.fake import FakeServer, Reply, choice, story

ANSWERED = [{"role": "user", "content": "b"}, {"role": "assistant", "content": "c"}]


def test_every_sampling_parameter_is_sent(sample, fake):
    (stored,) = sample(["Rain"], temperature=0.7, extra_body={"top_k": 40}).samples()
    assert fake.paths == ["/v1/chat/completions"]
    assert fake.bodies == [
        {
            "model": "pair",
            "messages": [{"role": "user", "content": "Rain"}],
            "gamma": 0.5,
            "temperature": 0.7,
            "top_p": 0.95,
            "max_tokens": 500,
            "top_k": 40,
            "seed": stored.seed,
        }
    ]


def test_a_model_name_keeps_its_own_gamma(sample, fake):
    assert sample(model="pair:instruct").manifest.settings.gamma == 1
    assert fake.bodies[0]["gamma"] == 1


@pytest.mark.parametrize(
    "given", [{"model": "pair:diverse"}, {"spread": 0.5}, {"extra_body": {"spread": 0.5}}]
)
def test_under_spread_samples_come_together_and_a_top_up_avoids_them(sample, fake, given):
    held = list(sample(["Rain", "Snow"], n=3, concurrency=1, **given).samples())
    assert [(s.index, s.completion_tokens) for s in held[:3]] == [(0, 1), (1, 2), (2, 3)]
    run = sample(["Rain", "Snow"], n=70, concurrency=1, **given)
    assert [body["n"] for body in fake.bodies] == [3, 3, 64, 3, 64, 3]
    snow = [s.text for s in run.samples() if s.prompt == "Snow"]
    assert [body["avoid"] for body in fake.bodies[4:]] == [snow[:3], snow[:67]]
    assert len({body["seed"] for body in fake.bodies}) == 6


def test_under_spread_a_conversations_rows_are_a_group_of_this_run_alone(sample, fake, tmp_path):
    prompts = [Prompt("Rain", incipit="It"), Prompt("Rain", incipit="So"), Prompt("Snow")]
    for name in "ab":
        sample(prompts, tmp_path / name, concurrency=1, spread=1)
    assert list(Counter(body.get("group") for body in fake.bodies).values()) == [2, 2, 2]


def test_under_spread_conversations_that_end_alike_avoid_only_their_own(sample, fake):
    prompts = [{"system": who, "instruction": "Speak."} for who in ("A crow", "A mole")]
    held = [[s.text] for s in sample(prompts, spread=1, concurrency=1).samples()]
    sample(prompts, spread=1, concurrency=1, n=2)
    assert [body["avoid"] for body in fake.bodies[2:]] == held


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["Be kind.", "Rate it.\n\nA pie"]),
        ({"template": "{input}? {prompt}"}, ["Be kind.", "A pie? Rate it."]),
        ({"template": "{system} {prompt}"}, ["Be kind. Rate it.\n\nA pie"]),
        ({"template": "{system} {prompt}", "format": "completion"}, "Be kind. Rate it.\n\nA pie"),
    ],
)
def test_each_part_of_a_task_is_sent_once(sample, fake, options, expected):
    sample([{"system": "Be kind.", "instruction": "Rate it.", "input": "A pie"}], **options)
    (body,) = fake.bodies
    assert (body.get("prompt") or [turn["content"] for turn in body["messages"]]) == expected


@pytest.mark.parametrize(("extra", "group"), [({"spread": 0}, None), ({"group": "all"}, "all")])
def test_the_users_own_spread_and_group_win(sample, fake, extra, group):
    sample(model="pair:diverse", extra_body=extra)
    assert {body.get("group") for body in fake.bodies} == {group}


def test_a_line_holds_the_sample_and_the_inputs_columns(sample, fake, out):
    sample([Prompt("Rain", "r", "It", columns={"genre": "noir", "Text": "human"})])
    assert json.loads((out / "samples.jsonl").read_text()) == {
        "prompt_id": "r",
        "index": 0,
        "prompt": "Rain",
        "incipit": "It",
        "text": "It" + story(fake.bodies[0]),
        "reasoning": None,
        "finish_reason": "stop",
        "prompt_tokens": 7,
        "completion_tokens": 13,
        "seed": fake.bodies[0]["seed"],
        "genre": "noir",
        "input_Text": "human",
    }


def test_a_chat_incipit_leaves_the_assistants_turn_open(sample, fake):
    sample([Prompt("Rain", incipit="It fell")], template="paper", system="Be brief.")
    (body,) = fake.bodies
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Writing prompt: Rain\n\nWrite a story"},
        {"role": "assistant", "content": "It fell"},
    ]
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)


@pytest.mark.parametrize(
    ("template", "incipit", "expected"),
    [
        ("paper", "It", "Writing prompt: {id}\n\nThe story is as follows: It"),
        ("paper", "", "Writing prompt: {id}\n\nThe story is as follows:"),
        ("{prompt}", "", "{id}"),
        ('{"a": 1} {Story type}: {prompt}', "It", '{"a": 1} noir: {id}\n\nIt'),
    ],
)
def test_completion_templates(sample, fake, template, incipit, expected):
    prompt = Prompt("{id}", incipit=incipit, columns={"story type": "noir"})
    sample([prompt], format="completion", template=template)
    assert (fake.paths[0], fake.bodies[0]["prompt"]) == ("/v1/completions", expected)


@pytest.mark.parametrize(
    ("base_prompt", "incipit", "expected"),
    [
        ("A tale:", "", "A tale:"),
        ("A tale:", "It", "A tale: It"),
        ("A tale:\n", "It", "A tale:\nIt"),
        ("A tale: It", "It", "A tale: It"),
    ],
)
def test_the_base_reads_its_prompt_and_the_incipit(sample, fake, base_prompt, incipit, expected):
    sample([Prompt("Rain", incipit=incipit, base_prompt=base_prompt)])
    assert fake.bodies[0]["base_prompt"] == expected


def test_seeds_differ_by_run_prompt_and_index_and_by_nothing_else(sample, tmp_path):
    def seeds(name, **options):
        run = sample(["a", "a", "b"], tmp_path / name, n=4, **options)
        return {(s.prompt_id, s.index): s.seed for s in run.samples()}

    first = seeds("first", seed=0)
    assert seeds("again", seed=0, concurrency=1, gamma=1) == first
    assert len({*first.values(), *seeds("other", seed=1).values()}) == 24


def test_a_second_folder_repeats_no_sample_unless_given_the_firsts_seed(sample, tmp_path):
    first, second = (sample(out=tmp_path / name, n=20) for name in "ab")
    again = sample(out=tmp_path / "c", n=20, seed=first.manifest.settings.seed)
    texts = [{s.text for s in run.samples()} for run in (first, second, again)]
    assert (len(texts[0] & texts[1]), len(texts[0] & texts[2])) == (0, 20)


def test_each_of_the_servers_options_is_a_setting():
    assert Options.model_fields.keys() <= Settings.model_fields.keys()


def test_a_field_left_out_is_neither_sent_nor_recorded(sample, fake):
    (stored,) = sample(extra_body={"seed": None, "max_completion_tokens": 9}).samples()
    assert stored.seed is None
    assert not {"seed", "max_tokens"} & fake.bodies[0].keys()


@pytest.mark.parametrize(
    "message",
    [
        {"content": "Rain.", "reasoning": "Hmm"},
        {"content": "Rain.", "reasoning_content": "Hmm"},
        {"content": "Rain.", "reasoning_content": None, "reasoning": "Hmm"},
        {"content": "<think>\nHmm\n</think>\n\nRain."},
        {"content": "Hmm</think>Rain."},
        {"content": "Hmm\n</think>\n\nRain."},
        {"content": "<think> Hmm </think> Rain."},
    ],
)
def test_reasoning_is_stored_apart(sample, fake, message):
    fake.script = [choice(**message)]
    assert [(s.text, s.reasoning) for s in sample().samples()] == [("Rain.", "Hmm")]


@pytest.mark.parametrize(
    "text",
    [
        "The tag </think> ends the thinking.",
        "Write `</think>` when done.",
        'It printed "</think>". Then it stopped.',
        "</think> is a closing tag.",
        "<think> opens it, and </think> ends it.",
        "Use it so: <think>\nHmm\n</think>\nRain.",
        "```\nHmm\n</think>\n```",
    ],
)
def test_a_reply_that_speaks_of_the_tag_is_kept_whole(sample, fake, text):
    fake.script = [text]
    assert [(s.text, s.reasoning) for s in sample().samples()] == [(text, None)]


def test_a_field_that_the_server_ignores_is_reported_once(sample, fake, capsys):
    reply = choice(content="Rain.").body | {"conformative": {"ignored": ["mirostat"]}}
    fake.respond = lambda body: Reply(200, reply)
    sample(n=3, extra_body={"mirostat": 2})
    assert capsys.readouterr().err.count('the server ignores "mirostat"') == 1


def test_a_prompts_samples_go_out_together_and_fill_the_server(sample, fake):
    fake.delay_s = 0.1
    sample(list("abcd"), n=4, concurrency=8)
    assert fake.peak_in_flight == 8
    assert sorted(body["messages"][0]["content"] for body in fake.bodies[:8]) == list("aaaabbbb")


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (Prompt("b"), {"template": "{prompt} {genre}"}, "prompt 2: the template needs {genre}"),
        (Prompt("b", body={"n": 3}), {}, 'prompt 2: remove "n"'),
        (Prompt("b", body={"min_p": float("nan")}), {}, "prompt 2: .* cannot be sent as JSON"),
        (Prompt("\ud83d"), {}, "prompt 2: .* cannot be stored as JSON"),
        ("b", {"template": "papre"}, "has no {prompt}"),
        ("b", {"extra_body": {"vllm_xargs": {"gamma": 0}}}, 'set "gamma" with --gamma'),
        ("b", {"extra_body": {"stream": True}}, 'remove "stream"'),
        ("b", {"top_k": 1, "extra_body": {"top_k": 2}}, '"top_k" is set twice'),
        ("b", {"spread": 2}, "spread: .* 1, got 2"),
        (Prompt("b", columns={"photo": b"PNG"}), {}, '"photo" cannot be stored as JSON'),
        (Prompt("b", messages=ANSWERED), {}, "ends with the assistant's turn"),
        ("b", {"gamma": 1.5}, "gamma: .* 1, got 1.5"),
        ("b", {"n": 0}, "n is 0"),
    ],
)
def test_bad_input_is_refused_before_any_request(sample, fake, out, last, options, message):
    with pytest.raises(UserError, match=message):
        sample([Prompt("a", columns={"genre": "noir"}), last], **options)
    assert not fake.bodies
    assert not out.exists()


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ("a", {"gamma": 0.5}, "gamma 0.5"),
        ("a", {"extra_body": {"control_tokens": "mix"}}, "control_tokens"),
        (Prompt("a", body={"vllm_xargs": {"gamma": 0.2}}), {}, "gamma 0.2"),
        (Prompt("a", base_prompt="b"), {}, "base_prompt"),
    ],
)
def test_what_another_server_would_ignore_is_refused(sample, prompt, options, named):
    with FakeServer(ours=False) as other, pytest.raises(UserError, match=f"{named} would be ign"):
        sample([prompt], url=other.url, **options)
    assert not other.bodies


def test_another_server_gets_only_openais_fields(sample):
    with FakeServer(ours=False) as other:
        sample(url=other.url, gamma=1)
    assert set(other.bodies[0]) == {
        "model",
        "messages",
        "temperature",
        "top_p",
        "max_tokens",
        "seed",
    }


def test_two_runs_share_an_event_loop(fake, tmp_path):
    async def both():
        server = Server(url=fake.url)
        return await asyncio.gather(
            *(agenerate([p], tmp_path / p, None, server, n=2) for p in "ab")
        )

    assert [[s.prompt for s in run.samples()] for run in asyncio.run(both())] == [
        ["a", "a"],
        ["b", "b"],
    ]
