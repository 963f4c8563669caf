"""Each way in which vLLM runs a step, against the oracle. A CPU gets stand-ins for CUDA graphs."""

from contextlib import contextmanager

import pytest
import torch
from torch._dynamo.utils import counters

from tests.conftest import ON_GPU
from tests.server.engine.engines import (
    MIXED,
    STORY,
    TOLERANCE,
    chat,
    counter,
    cpu_only,
    engine,
    made_up_pair,
    request,
    runner,
    worst_error,
)
from tests.server.oracle import Oracle

MODES = {"eager": "NONE", "piecewise": "PIECEWISE", "full": "FULL_AND_PIECEWISE"}
SIZES = [1, 2, 4, 8, 24]  # A step of more tokens runs without a graph.
# Transformers itself is off by 0.05 on these models in float16. A stale input is off by over 1.
TOLERANCES = {"float32": TOLERANCE, "float16": 0.15}
OWN_PROMPTS = [{"base_prompt": "Once"}, {"base_prompt": STORY * 4}, {"base_only": True}]


def variants():
    cases = [("piecewise", "float32", False), ("full", "float32", False), ("full", "float32", True)]
    if ON_GPU:
        cases = [(mode, dtype, mode != "piecewise") for mode in MODES for dtype in TOLERANCES]
        cases += [("full", "float16", False), ("piecewise", "float16", True)]
    for mode, dtype, exposed in cases:
        name = f"{mode}-{dtype}" + "-exposed" * exposed
        own_process = [pytest.mark.xdist_group(name)] * ON_GPU
        yield pytest.param((mode, dtype, exposed), id=name, marks=own_process)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    family = "llama" if ON_GPU else "qwen3"  # The CPU platform has a replay of its own for Llama.
    other_shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_key_value_heads": 1}
    return made_up_pair(tmp_path_factory.mktemp("pair"), family, base=other_shape)


@contextmanager
def running(pair, mode, **settings):
    settings |= {"max_num_batched_tokens": 40, "max_num_seqs": 8, "max_model_len": 160}
    if ON_GPU:
        graphs = {"cudagraph_mode": MODES[mode], "cudagraph_capture_sizes": SIZES}
        settings |= {"async_scheduling": True, "enforce_eager": mode == "eager"}
        settings |= {"compilation_config": graphs} if mode != "eager" else {}
    with engine(*pair, num_gpu_blocks_override=12, **settings) as llm:
        if not ON_GPU:
            from tests.server.engine import graph_stand_in

            graph_stand_in.capture(runner(llm), MODES[mode], SIZES)
        yield llm


@pytest.fixture(scope="class")
def llm(pair, variant):
    mode, dtype, exposed = variant
    with running(pair, mode, dtype=dtype, expose_base=exposed) as llm:
        yield llm


@pytest.mark.parametrize("variant", [*variants()], scope="class")
class TestMode:
    @pytest.fixture
    def check(self, llm, pair, variant):
        """Half precision moves the edge of a nucleus too far to compare, so it has none."""
        _, dtype, _ = variant
        whole = {"top_p": 1.0, "truncate": False} if dtype == "float16" else {}

        def check(cases, prompts=None):
            cases = [case | whole for case in cases]
            error = worst_error(llm, Oracle(*pair), cases, prompts)
            print(f"largest error {error:.1e}")
            assert error < TOLERANCES[dtype]

        return check

    def test_batches_of_every_kind(self, llm, variant, check, monkeypatch):
        mode, dtype, exposed = variant
        manager, modes = runner(llm).cudagraph_manager, set()
        dispatch, compilations = manager.dispatch, counters["frames"]["total"]

        def noting(*args, **kwargs):
            modes.add((chosen := dispatch(*args, **kwargs)).cg_mode.name)
            return chosen

        monkeypatch.setattr(manager, "dispatch", noting)
        check([{"gamma": 1.0}], [f"Alone {STORY}"])
        check([{}], [f"Alone {STORY}"])
        cases = [*MIXED[:5], *OWN_PROMPTS * exposed]
        check([case | {"max_tokens": 3 + i} for i, case in enumerate(cases)])
        for case in OWN_PROMPTS * exposed:
            check([case])

        assert modes == {"NONE", *MODES[mode].split("_AND_")}
        assert counters["frames"]["total"] == compilations
        if ON_GPU and dtype == "float16":
            layers = runner(llm).compilation_config.static_forward_context.values()
            assert {layer.attn_backend.get_name() for layer in layers} == {"FLASH_ATTN"}

    def test_preemption(self, llm, variant, check):
        cases = [*MIXED[:5], *OWN_PROMPTS[:2] * variant[2]]
        before = counter(llm, "num_preemptions")
        long = {"max_tokens": 40, "ignore_eos": True}
        check(
            [case | long for case in cases], [chat(llm, f"{i} {STORY}") for i in range(len(cases))]
        )
        assert counter(llm, "num_preemptions") > before

    def test_a_tower_that_no_request_reads_is_left_out(self, llm, variant):
        """A tower that runs writes to the KV cache, even from inside a graph."""
        layers = runner(llm).compilation_config.static_forward_context
        caches = {"instruct": [], "base": []}
        for name, layer in layers.items():
            caches["base" if name.startswith("base.") else "instruct"].append(layer.kv_cache)

        def towers_run(**case):
            before = {tower: torch.stack(own) for tower, own in caches.items()}
            llm.generate(f"{case}", request(ignore_eos=True, **case), use_tqdm=False)
            return {
                tower for tower, own in caches.items() if not torch.stack(own).equal(before[tower])
            }

        assert towers_run() == {"instruct", "base"}
        assert towers_run(gamma=1.0) == {"instruct"}
        if variant[2]:
            assert towers_run(base_only=True) == {"base"}


@cpu_only
class TestTheStandIn:
    def test_catches_an_overwritten_output(self, pair, monkeypatch):
        from conformative_server.engine.model import ConformativeForCausalLM

        def without_the_copy(self, input_ids, positions, base_input_ids, **_):
            outputs = (
                self.instruct(input_ids, positions, None),
                self.base(base_input_ids, positions, None),
            )
            return torch.cat(outputs, -1)

        monkeypatch.setattr(ConformativeForCausalLM, "forward", without_the_copy)
        with running(pair, "eager") as llm:
            assert worst_error(llm, Oracle(*pair), [{}]) < TOLERANCE
        with running(pair, "piecewise") as llm:
            assert worst_error(llm, Oracle(*pair), [{}]) > 1

    @pytest.mark.parametrize("mode", ["piecewise", "full"])
    def test_catches_a_stale_input(self, pair, monkeypatch, mode):
        from conformative_server.engine.readings import Readings

        def elsewhere(self, *args):
            self._ids["base"] = self._ids["base"].clone()
            write(self, *args)

        write = Readings.write
        with running(pair, mode) as llm:
            monkeypatch.setattr(Readings, "write", elsewhere)
            assert worst_error(llm, Oracle(*pair), [{}]) > 1


@cpu_only  # A GPU compiles for each kind of graph above.
def test_traced_and_split_as_for_compilation(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    pair = made_up_pair(tmp_path, both={"num_hidden_layers": 1})
    graphs = counters["stats"]["unique_graphs"]
    with engine(*pair, expose_base=True, compilation_config={"mode": 3, "backend": "eager"}) as llm:
        assert worst_error(llm, Oracle(*pair), [*MIXED[:3], *OWN_PROMPTS]) < TOLERANCE
    assert counters["stats"]["unique_graphs"] >= graphs + 2
