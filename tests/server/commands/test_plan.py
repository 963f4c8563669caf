import shlex
from functools import cache
from math import prod

import pytest

from conformative import UserError
from conformative_server.commands.plan import main
from conformative_server.pair.shape import Place, Shape
from conformative_server.pair.sizing import GIB, Layout, choose, layouts
from tests.server.commands.shapes import CONFIGS, write_config


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return cache(lambda name: Shape.read(write_config(folder, name)))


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
    assert shapes(name).weight_bytes() / 2e9 == pytest.approx(billions, abs=0.005)
    assert shapes(name).token_bytes() == kv_kib * 1024


# From vLLM 0.36, with each model built alone for an A100 with `language_model_only`: billions of
# parameters, and the MiB that `_max_memory_usage_bytes_from_groups` reserves for 32,768 tokens.
IN_VLLM = {
    "qwen3_moe": (30.5, 3072),
    "mixtral": (46.7, 4096),
    "gemma3": (27.0, 4990),
    "gemma4": (30.7, 6610),
    "gemma4_e2b": (4.6, 247),
    "mistral3": (23.6, 5120),
    "qwen3_5": (9.0, 1188),
    "granite4": (6.9, 353),
    "olmo3": (7.3, 7192),
}


@pytest.mark.parametrize("name", IN_VLLM)
def test_recent_families_take_what_vllm_gives_them(shapes, name):
    billions, reserved_mib = IN_VLLM[name]
    assert shapes(name).weight_bytes() / 2e9 == pytest.approx(billions, abs=0.05)
    # vLLM rounds up to whole blocks, and pads Gemma 3's 52 windowed layers to 60.
    share = shapes(name).request_bytes(32768, in_flight=4096) / 2**20 / reserved_mib
    assert (0.92 if name == "gemma3" else 0.95) < share <= 1


@pytest.mark.parametrize(
    ("name", "billions"), [("qwen3_moe", 3.3), ("olmoe", 1.3), ("mixtral", 12.9)]
)
def test_only_the_chosen_experts_are_active(shapes, name, billions):
    """The published figures count the input embedding too."""
    active = shapes(name).active_weights + shapes(name).embedding_weights
    assert active / 1e9 == pytest.approx(billions, abs=0.06)


def test_a_model_that_branches_on_positions_is_measured_too(shapes, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    stretched = Shape.read(write_config(tmp_path, "llama3", rope_parameters=rope))
    assert stretched.caches == shapes("llama3").caches


def test_recurrent_state_has_vllms_shapes(shapes):
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator as Vllm

    conv, state = map(prod, Vllm.mamba2_state_shape(1, 3072, 1, 48, 64, 128, 4))
    assert shapes("granite4").caches[0].state_bytes == 2 * conv + 2 * state
    conv, state = map(prod, Vllm.gated_delta_net_state_shape(1, 16, 32, 128, 128, 4))
    assert shapes("qwen3_5").caches[0].state_bytes == 2 * conv + 4 * state
    assert not shapes("granite4").splits(Place(tensor=8))


def test_replicas_share_out_their_experts(shapes):
    pair = [shapes("mixtral")] * 2
    experts = 32 * 8 * 3 * 4096 * 14336
    each = 46_702_792_704 - experts + experts // 4
    assert Layout(4, 1, 1).weight_bytes(pair) == 2 * each * 2
    flags = choose(pair, 4, 80 * GIB, 4096).flags(pair)
    assert flags == ["--data-parallel-size 4", "--enable-expert-parallel"]
    assert Layout(1, 1, 4).flags(pair) == ["--pipeline-parallel-size 4"]
    assert max(way.data * way.tensor for way in layouts(pair, 16)) == 8


def test_exposing_the_base_costs_the_windows_their_saving(tmp_path, capsys):
    def plan(*flags):
        assert main([olmo, "--base", olmo, "--context=16384", *flags]) == 0
        lines = capsys.readouterr().out.splitlines()
        return lines[2].split("|")[-3].strip(), lines[-1]

    olmo = write_config(tmp_path, "olmo3")  # A token takes 16 KiB in each layer.
    assert plan()[0] == f"{(8 * 16384 + 24 * 4096) // 64:,}"
    cache_mib, command = plan("--expose-base")
    assert cache_mib == f"{32 * 16384 // 64:,}"
    assert "--expose-base" in command


@pytest.mark.parametrize("name", CONFIGS)
def test_three_a100s_are_never_asked_to_split_heads(shapes, name):
    pair = [shapes(name)] * 2
    assert layouts(pair, 3) == [Layout(3, 1, 1), Layout(1, 1, 3)]
    assert choose(pair, 3, 80 * GIB, 1024).flags(pair) == ["--data-parallel-size 3"]
    assert choose(pair, 3, 40 * GIB, 1024).flags(pair) == ["--pipeline-parallel-size 3"]
    assert choose(pair, 2, 40 * GIB, 1024).flags(pair) == ["--tensor-parallel-size 2"]


def test_a_base_with_other_heads_rules_out_its_own_splits(shapes, tmp_path):
    heads = {"hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2}
    small = Shape.read(write_config(tmp_path, "llama3", **heads))
    assert {way.tensor for way in layouts([shapes("llama3"), small], 8)} == {1, 2}


def test_stages_hold_the_layers_that_vllm_gives_them(shapes):
    llama, gemma = shapes("llama3"), shapes("gemma2")
    assert [llama.token_bytes(Place(1, 3, stage)) // 4096 for stage in range(3)] == [11, 11, 10]
    assert sum(map(llama.weight_bytes, Layout(1, 1, 3).stages)) == llama.weight_bytes()
    tied_copy = 256000 * 3584 * 2
    assert sum(map(gemma.weight_bytes, Layout(1, 1, 2).stages)) == gemma.weight_bytes() + tied_copy


def test_kv_heads_are_copied_when_gpus_outnumber_them(shapes):
    assert {shapes("llama3").token_bytes(Place(tensor)) for tensor in (8, 16)} == {16 * 1024}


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
