"""How generated texts and human references cover each other, from their embeddings."""

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from importlib import import_module

import numpy as np
from loky import cpu_count, get_reusable_executor

from conformative_eval.metrics import Undefined

NEIGHBOURS = 3
MAUVE_SEEDS = (25, 26, 27)  # the first is the package's default
_MAUVE_MIN_TEXTS = 20  # it makes a cluster for each ten
_WORKER_IDLE_S = 120
_BLOCK = 256  # rows of distances held at once
_ROUNDING = 1e-12  # of a squared distance, relative to the squared lengths


def precision_recall(
    real: np.ndarray, generated: np.ndarray, k: int = NEIGHBOURS
) -> tuple[float, float]:
    """Improved Precision and Recall (Kynkäänniemi et al., 2019)."""
    return float(covered(generated, real, k).mean()), float(covered(real, generated, k).mean())


def covered(points: np.ndarray, by: np.ndarray, k: int = NEIGHBOURS) -> np.ndarray:  # [num_points]
    """Whether each point is as near to some row of `by` as that row's `k`th neighbour is."""
    if len(by) <= k:
        raise Undefined(f"it needs more than {k} texts and as many references")
    by = np.asarray(by, np.float64)
    radii = np.concatenate([np.partition(d, k)[:, k].copy() for d in _squared_distances(by, by)])
    radii += _ROUNDING * np.einsum("ij,ij->i", by, by)  # the boundary counts, as do duplicates
    return np.concatenate([(d <= radii).any(axis=1) for d in _squared_distances(points, by)])


def mauve(
    real: np.ndarray, generated: np.ndarray, seeds: Sequence[int] = MAUVE_SEEDS
) -> list[float]:
    """MAUVE with mauve-text's default settings, once for each seed of its clustering."""
    return start_mauve(real, generated, seeds).result()


def start_mauve(
    real: np.ndarray, generated: np.ndarray, seeds: Sequence[int] = MAUVE_SEEDS
) -> Future[list[float]]:
    """`mauve` in another process, since it takes as long as all the other metrics together."""
    if min(len(real), len(generated)) < _MAUVE_MIN_TEXTS:
        raise Undefined(f"it needs {_MAUVE_MIN_TEXTS} texts and as many references")
    if not np.ptp(np.vstack([real, generated]), axis=0).any():
        raise Undefined("all the texts and references are the same")
    threads = {"OMP_NUM_THREADS": str(max(1, cpu_count() - 1))}  # leaves the caller a core
    worker = get_reusable_executor(
        1, timeout=_WORKER_IDLE_S, initializer=_prepare_worker, env=threads
    )
    return worker.submit(_compute_mauve, real, generated, seeds)


def _prepare_worker() -> None:
    import_module("sklearn.decomposition")  # It fails to load while torch is hidden.
    # mauve-text would spend seconds importing these, which it needs only to embed texts itself.
    sys.modules.update(torch=None, transformers=None)  # type: ignore[call-overload]
    import_module("mauve")
    del sys.modules["torch"], sys.modules["transformers"]
    # Its defaults always make Faiss warn of small clusters, and it does so from C++.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _compute_mauve(real: np.ndarray, generated: np.ndarray, seeds: Sequence[int]) -> list[float]:
    from mauve import compute_mauve

    return [float(compute_mauve(real, generated, seed=seed).mauve) for seed in seeds]


def _squared_distances(points: np.ndarray, others: np.ndarray) -> Iterator[np.ndarray]:
    lengths = np.einsum("ij,ij->i", others, others)
    for start in range(0, len(points), _BLOCK):
        block = np.asarray(points[start : start + _BLOCK], np.float64)
        yield (-2 * block) @ others.T + lengths + np.einsum("ij,ij->i", block, block)[:, None]
