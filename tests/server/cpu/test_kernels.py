"""The CPU kernels against plain torch in float64, at awkward sizes."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch

from conformative import UserError
from conformative_server.cpu import linear, panels, sampling, tile
from conformative_server.cpu.simd import LANES

DTYPES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True)
def seeded_on_every_core():
    """The suite's engines run on one, and torch shares numba's threads."""
    torch.manual_seed(0)
    num_threads = torch.get_num_threads()
    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)
    yield
    torch.set_num_threads(num_threads)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("head_size", "group_size", "window", "soft_cap"),
    [(64, 3, None, 0), (80, 1, 40, 0), (256, 2, None, 2.0), (18, 7, 5, 0), (128, 16, None, 0)],
)
def test_attention(dtype, head_size, group_size, window, soft_cap):
    from conformative_server.cpu.attention import PagedAttention, Step

    kv_heads, length, scale = 2, 75, head_size**-0.5
    heads = kv_heads * group_size
    attention = PagedAttention(heads, head_size, scale, kv_heads, None, window, "auto", soft_cap)
    query = torch.randn(2, length, heads, head_size).to(dtype)
    key, value = torch.randn(2, 2, length, kv_heads, head_size).to(dtype)
    table = np.array([[4, 0, 2], [5, 3, 1]], np.int32)
    # A block's last occupant may have left anything in it.
    cache = torch.full((6, kv_heads, LANES, 2 * head_size), torch.nan, dtype=dtype)

    repeated = [x.double().repeat_interleave(group_size, 2) for x in (key, value)]
    scores = torch.einsum("rqhd,rkhd->rhqk", query.double(), repeated[0]) * scale
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    age = torch.arange(length)[:, None] - torch.arange(length)
    scores.masked_fill_((age < 0) | (age >= (window or length)), -torch.inf)
    expected = torch.einsum("rhqk,rkhd->rqhd", scores.softmax(-1), repeated[1])

    for spans in [(0, 33), (0, 74)], [(33, 75), (74, 75)]:  # prefill, then prefill beside decode
        rows = np.repeat([0, 1], [end - start for start, end in spans])
        positions = np.concatenate([np.arange(*span) for span in spans])
        step = Step(
            np.array([0, (rows == 0).sum(), len(rows)], np.int32),
            np.array([end for _, end in spans], np.int32),
            table[rows, positions // LANES] * LANES + positions % LANES,
            table,
            {},
        )
        inputs = [x[rows, positions] for x in (query, key, value)]
        out = attention.forward(None, *inputs, cache, step, torch.empty_like(inputs[0]))
        assert (out - expected[rows, positions]).abs().max() < DTYPES[dtype]


def test_a_head_that_would_not_fill_its_words_is_refused():
    from conformative_server.cpu.attention import PagedAttention

    with pytest.raises(UserError, match="heads of an odd size"):
        PagedAttention(1, 17, 1.0, 1)


def product_error(rows, inputs, width, dtype, int8=False):
    weight = (torch.randn(width, inputs) / inputs**0.5).to(dtype)
    x, bias = torch.randn(rows, inputs).to(dtype), torch.randn(width).to(dtype)
    layer = SimpleNamespace(weight=weight, pack_as_int8=int8)
    linear.prepack(layer, remove_weight=True)
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    return (layer.cpu_linear(x, layer.weight, bias) - expected).abs().max()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("int8", [False, True][: 1 + tile.HAS_INT8])
def test_linear(dtype, int8):
    for rows in *range(1, 14), 25, 250:
        assert product_error(rows, 300, 70, dtype, int8) < (0.07 if int8 else DTYPES[dtype])
    assert product_error(3, 33, 5, dtype) < DTYPES[dtype]


@pytest.mark.parametrize("int8", [False, True][: 1 + tile.HAS_INT8])
def test_equal_rows_share_a_product_and_nearly_equal_ones_do_not(int8):
    product = panels.Panels(torch.randn(70, 300).bfloat16(), int8)
    kinds = torch.randn(300).bfloat16() + 9 * torch.eye(300).bfloat16()  # each differs in one place
    order = torch.cat([torch.randint(300, (300,)), torch.tensor([7, 8] * 20)])
    alone = torch.cat([product(row[None], None, None) for row in kinds])
    assert len(alone.unique(dim=0)) == 300
    assert product(kinds[order], None, None).equal(alone[order])

    words = torch.randn(5, 64)[[0, 1, 0, 2, 1, 0]].view(torch.int32).flatten()
    distinct, twins = panels._distinct(words.numpy(), 6, 64)
    assert (distinct.tolist(), twins.tolist()) == ([0, 1, 3], [2, 4, 5, -1, -1, -1])


@pytest.mark.extended
def test_a_cpu_without_bfloat16_instructions(tmp_path):
    haswell = {
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    tests = [__file__, "tests/server/engine/test_real_pair.py::TestBfloat16::test_logprobs"]
    check = "import torch; assert not torch.ops.mkldnn._is_mkldnn_bf16_supported()"
    for arguments in ["-c", check], ["-m", "pytest", "-q", *tests]:
        subprocess.run([sys.executable, *arguments], env=os.environ | haswell, check=True)


def test_ties_at_the_edge_keep_the_lowest_ids():
    logits = torch.tensor([[0.0, 1.0, 0.0, 0.0, 0.0]] * 2)
    sampling.apply_top_k_top_p(logits, torch.tensor([3, 5]).int(), torch.tensor([1.0, 0.5]))
    assert logits.isfinite().tolist() == [[1, 1, 1, 0, 0], [1, 1, 0, 0, 0]]


@pytest.mark.parametrize("vocab", [1, 31, 1000])
def test_top_p_equals_a_stable_sort(vocab):
    logits = (torch.randn(200, vocab) * torch.rand(200, 1) * 20).bfloat16().float()
    logits[:, 1:].masked_fill_(torch.rand(200, vocab - 1) < 0.3, -torch.inf)
    p = torch.rand(200).clamp(1e-3, 0.999)
    ordered, order = logits.double().softmax(-1).sort(descending=True, stable=True)
    expected = torch.empty_like(logits, dtype=bool)
    expected.scatter_(1, order, ordered.cumsum(-1) - ordered < p[:, None])
    assert sampling.apply_top_k_top_p(logits, None, p).isfinite().equal(expected)
