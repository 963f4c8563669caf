import numpy as np
import pytest
from pytest import approx
from scipy.stats import ttest_rel

from conformative_eval import Measure, Undefined
from conformative_eval.statistics import gap_closed, holm, paired_test, ratio_interval


def test_paired_test_agrees_with_scipy():
    first, second = np.random.default_rng(0).normal(size=(2, 53))
    test = paired_test(first + 0.3, second)
    assert test.t == approx(ttest_rel(first + 0.3, second).statistic)
    assert test.p_two_sided == approx(ttest_rel(first + 0.3, second).pvalue)
    assert test.p_one_tailed == approx(ttest_rel(first + 0.3, second, alternative="greater").pvalue)
    assert test.effect_size == approx(test.t / np.sqrt(53))
    assert test.interval == approx(ttest_rel(first + 0.3, second).confidence_interval(), abs=0.04)


@pytest.mark.parametrize("values", [[1.0], [0.1, 0.7, 2.3]])
def test_no_test_without_variation(values):
    with pytest.raises(Undefined):
        paired_test(np.array(values) + 0.1, np.array(values))


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.6, 0.9]) == [1, 1]


def test_intervals_cover_the_mean_even_for_eight_prompts():
    samples = np.random.default_rng(0).normal(size=(300, 8))
    intervals = [ratio_interval(sample, np.ones(8)) for sample in samples]
    assert 0.91 < np.mean([low < 0 < high for low, high in intervals]) < 0.98


def test_gap_closed_needs_a_clear_gap():
    instruct, noise = np.random.default_rng(0).normal(size=(2, 20))
    base = instruct + 4 + noise
    share, (low, high) = gap_closed(instruct + 1, instruct, base)
    assert low < share == approx(1 / (4 + noise.mean())) and share < high
    for unclear in (instruct + noise - noise.mean() + 0.01, instruct - 4 + noise):
        with pytest.raises(Undefined, match="not clearly above"):
            gap_closed(instruct + 1, instruct, unclear)


def test_seeds_are_averaged_within_a_prompt():
    seeds = [Measure.mean_of("ab", values) for values in ([1, 3], [3, 5])]
    both = Measure.over_seeds(seeds)
    assert (both.value, both.per_prompt, both.spread) == (3, {"a": 2, "b": 4}, approx(2**0.5))
    assert Measure.over_seeds([*seeds, Measure(reason="why")]).reason == "why"
