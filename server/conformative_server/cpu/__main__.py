"""Fills numba's cache. On a first start this runs on another core while vLLM is imported."""

import numpy as np
import torch

from conformative_server.cpu import linear, mixing, paged, sampling, tile
from conformative_server.cpu.simd import LANES, LIKE

x, scores = torch.zeros(2, LANES, dtype=torch.bfloat16), torch.zeros(2, LANES)
slots, nothing = torch.arange(2), np.zeros(0, np.int64)

linear.pack(x)(x, x, None)
tables = np.zeros((0, 0), np.int32), np.zeros((0, 4), np.int64), np.zeros((0, 0, 0), np.float32)
likes = LIKE[x.dtype], tile.input_like(x.dtype)
paged.write_and_attend(likes, (0,) * 5, (0,) * 5, (0,) * 4, 1.0, 0.0, nothing, *tables)
mixing.mix_base_(scores, x, x, LANES, torch.ones(2), slots, torch.ones(2, 2, dtype=torch.bool))
sampling.apply_top_k_top_p(scores, None, None)
sampling.gumbel_sample(scores, slots, torch.ones(2), slots, slots, False, False)
sampling.log_total(scores)
