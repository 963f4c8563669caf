"""Plain torch for vLLM's compiled CPU kernels of experts and recurrent layers: right, but slow."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu, softplus
from transformers.activations import ACT2FN
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_fn_cpu
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from conformative import UserError

GATES = {"silu": silu, "gelu": ACT2FN["gelu"], "gelu_tanh": ACT2FN["gelu_pytorch_tanh"]}


def apply_experts(
    self: Any,
    output: Tensor,  # [num_tokens, hidden]
    hidden_states: Tensor,
    w1: Tensor,  # [num_local_experts, 2 * width, hidden]: gate, then up
    w2: Tensor,  # [num_local_experts, hidden, width]
    topk_weights: Tensor,  # [num_tokens, k]
    topk_ids: Tensor,
    activation: Any,
    expert_map: Tensor | None,  # each expert's place on this rank, or -1
    apply_router_weight_on_input: bool,
    **unused: Any,
) -> None:
    if activation.value not in GATES or self.w1_bias is not None or apply_router_weight_on_input:
        raise UserError("The CPU platform runs only gated experts with no bias. Use a GPU.")
    local = topk_ids if expert_map is None else expert_map[topk_ids]
    total = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in local[local >= 0].unique():
        tokens, ranks = (local == expert).nonzero(as_tuple=True)
        gate, up = linear(hidden_states[tokens], w1[expert]).chunk(2, -1)
        result = linear(GATES[activation.value](gate) * up, w2[expert])
        total.index_add_(0, tokens, result * topk_weights[tokens, ranks, None])
    output.copy_(total)


def conv_update(
    x: Tensor, state: Tensor, weight: Tensor, bias: Any, activation: Any, slots: Tensor, *_: Any
) -> Tensor:
    """One token for each request."""
    starts, resumed = torch.arange(len(x) + 1), torch.ones(len(x))
    return causal_conv1d_fn_cpu(x.T, weight, bias, state, starts, slots, resumed, activation).T


def _mamba_step(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Advance `state`, [heads, head_size, state_size], by one token, and read it."""
    b, c = (each.repeat_interleave(len(state) // len(each), 0)[:, None] for each in (b, c))
    state.copy_(state * (dt[..., None] * a).exp() + (dt * x)[..., None] * b)
    return (state * c).sum(-1)


def mamba_scan(out: Tensor, states: Tensor, x: Tensor, dt: Tensor, *rest: Any) -> None:
    a, b, c, skip, _, starts, chunk_states, chunk_starts = rest
    ends = [] if chunk_states is None else chunk_starts[1:].tolist()
    for state, (start, end) in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(start, end):
            read = _mamba_step(state, x[t], dt[t, :, None], a[:, None, None], b[t], c[t])
            out[t] = read + skip[:, None] * x[t]
            if t + 1 in ends:
                chunk_states[ends.index(t + 1)] = state


def mamba_update(states: Tensor, x: Tensor, dt: Tensor, *rest: Any) -> None:
    a, b, c, skip, _, dt_bias, _, sources, targets, _, out, *_ = rest
    for t, (source, target) in enumerate(zip(sources.flatten(), targets.flatten(), strict=True)):
        state = states[source].to(torch.float32, copy=True)
        out[t] = _mamba_step(state, x[t], softplus(dt[t].float() + dt_bias), a, b[t], c[t])
        out[t] += skip * x[t]
        states[target] = state


def gated_delta_net(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType
) -> None:
    context, name = get_forward_context(), _resolve_layer_name(layer_name)
    if context.attn_metadata is None:  # vLLM is profiling
        return
    layer, step = context.no_compile_layers[name], context.attn_metadata[name]
    windows, states = layer.kv_cache
    windows = windows if is_conv_state_dim_first() else windows.mT
    conv = layer.conv1d.weight[:, 0], layer.conv1d.bias
    decay, beta = -layer.A_log.exp() * softplus(a.float() + layer.dt_bias), b.sigmoid()

    def advance(slot: Tensor, tokens: slice) -> None:
        x, bounds = mixed_qkv[tokens].T, torch.tensor([0, tokens.stop - tokens.start])
        x = causal_conv1d_fn_cpu(x, *conv, windows, bounds, slot[None], torch.ones(1)).T
        q, k, v = layer.rearrange_mixed_qkv(x)
        q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], 2) for each in (q, k))
        gates, state = (decay[None, tokens], beta[None, tokens]), states[slot].mT[None]
        out, state = torch_recurrent_gated_delta_rule(q, k, v, *gates, state, True, True)
        core_attn_out[tokens], states[slot] = out[0], state[0].mT

    for row, (start, end) in enumerate(pairwise(step.non_spec_query_start_loc.tolist())):
        slot = step.non_spec_state_indices_tensor[row]
        if step.has_initial_state is not None and not step.has_initial_state[row]:
            windows[slot], states[slot] = 0, 0
        if offset := step.checkpoint and step.checkpoint.offsets[row]:  # for the prefix cache
            advance(slot, slice(start, start := start + offset))
            saved = step.checkpoint.state_indices[row]
            windows[saved], states[saved] = windows[slot], states[slot]
        advance(slot, slice(start, end))


def install() -> None:
    cpu_moe.CPUUnquantizedExperts.apply = apply_experts
    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
    causal_conv1d.causal_conv1d_update_cpu_vec = conv_update
    _cpu_ops.mamba_chunk_scan_fwd_cpu = mamba_scan
    _cpu_ops.selective_state_update_cpu = mamba_update
    gdn_attention.cpu_gdn_attention_core = gated_delta_net
