import shlex
from dataclasses import replace

import pytest

from conformative import UserError
from conformative_server.commands.plan import main
from conformative_server.pair.sizing import GIB, Layout, Shape, choose, layouts
from tests.server.commands.shapes import CONFIGS, write_config


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return {name: Shape.read(write_config(folder, name)) for name in CONFIGS}


@pytest.mark.parametrize(
    ("name", "billions", "kv_kib"),
    [
        ("gemma2", 9.24, 336),
        ("llama3", 8.03, 128),
        ("mistral", 7.25, 128),
        ("olmo", 6.89, 512),
        ("olmo2", 7.30, 512),
    ],
)
def test_sizes_are_the_published_ones(shapes, name, billions, kv_kib):
    assert shapes[name].weight_bytes() / 2e9 == pytest.approx(billions, abs=0.005)
    assert shapes[name].token_bytes() == kv_kib * 1024


@pytest.mark.parametrize("name", CONFIGS)
def test_three_a100s_are_never_asked_to_split_heads(shapes, name):
    pair = [shapes[name]] * 2
    assert layouts(pair, 3) == [Layout(3, 1, 1), Layout(1, 1, 3)]
    assert choose(pair, 3, 80 * GIB, 1024).flags == ["--data-parallel-size 3"]
    assert choose(pair, 3, 40 * GIB, 1024).flags == ["--pipeline-parallel-size 3"]
    assert choose(pair, 2, 40 * GIB, 1024).flags == ["--tensor-parallel-size 2"]


def test_a_base_with_other_heads_rules_out_its_own_splits(shapes):
    small = replace(shapes["llama3"], num_heads=14, num_kv_heads=2)
    assert {way.tensor for way in layouts([shapes["llama3"], small], 8)} == {1, 2}


def test_stages_hold_the_layers_that_vllm_gives_them(shapes):
    llama, gemma = shapes["llama3"], shapes["gemma2"]
    assert [llama.token_bytes(1, 3, stage) // 4096 for stage in range(3)] == [11, 11, 10]
    assert sum(llama.weight_bytes(1, 3, stage) for stage in range(3)) == llama.weight_bytes()
    tied_copy = 256000 * 3584 * 2
    assert sum(gemma.weight_bytes(1, 2, s) for s in range(2)) == gemma.weight_bytes() + tied_copy


def test_kv_heads_are_copied_when_gpus_outnumber_them(shapes):
    assert shapes["llama3"].token_bytes(16) == shapes["llama3"].token_bytes(8) == 16 * 1024


def test_quantised_layers_shrink_and_embeddings_do_not(tmp_path):
    awq = write_config(tmp_path, "llama3", quantization_config={"quant_method": "awq", "bits": 4})
    assert Shape.read(awq).weight_bytes() / 1e9 == pytest.approx(6.98 / 2 + 2.10, abs=0.01)
    fp8 = Shape.read(write_config(tmp_path / "b", "llama3"), quantization="fp8")
    assert fp8.weight_bytes() / 1e9 == pytest.approx(6.98 + 2.10, abs=0.01)


def test_the_command_prints_both_estimates_and_a_command(tmp_path, capsys):
    llama = write_config(tmp_path / "my models", "llama3")
    assert main([llama, "--base", llama, "--gpus", "3", "--gpu-memory", "80"]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "-size 3" in line]
    # Of 73.6 GiB, 3.5 is working memory. A request takes 1 GiB in the pair and half that alone.
    assert [(row[0], row[2], row[4]) for row in rows[:4:2]] == [
        ("pair", "29.9", "120"),
        ("instruct alone", "15.0", "330"),
    ]
    flags = ["--base", llama, "--data-parallel-size", "3", "--max-model-len", "4096"]
    assert shlex.split(lines[-1]) == ["conformative", "serve", llama, *flags]


def test_what_cannot_work_is_named(tmp_path):
    gemma, olmo = write_config(tmp_path, "gemma2"), write_config(tmp_path, "olmo")
    with pytest.raises(UserError, match="does not fit"):
        main([gemma, "--base", gemma, "--gpu-memory", "40"])
    with pytest.raises(UserError, match=r"4096 tokens that .*olmo reads"):
        main([gemma, "--base", olmo, "--context", "8000"])
    with pytest.raises(UserError, match="--base"):
        main([gemma])


@pytest.mark.parametrize("text", ["", "{}", "[]", '{"model_type": "llama", "hidden_size": "big"}'])
def test_a_broken_configuration_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=f"Cannot read {tmp_path}"):
        Shape.read(str(tmp_path))


@pytest.mark.parametrize(
    "flag", ["--gpus=0", "--gpu-memory=nan", "--gpu-memory=81920", "--context=0"]
)
def test_senseless_numbers_are_refused(flag, capsys):
    with pytest.raises(SystemExit):
        main(["model", flag])
    assert f"error: {flag.partition('=')[0]}" in capsys.readouterr().err
