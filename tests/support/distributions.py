"""Statistical checks. A right sampler fails one for about one seed in 10,000."""

import math

import torch

N = 2**15
_SIGNIFICANCE = 1e-4


def normal_cdf(x):
    return torch.special.ndtr(x)


def exponential_cdf(x):
    return -torch.expm1(-x)


def assert_follows(quantiles):
    """Kolmogorov-Smirnov, on samples that went through their distribution function."""
    count = quantiles.numel()
    distance = (quantiles.flatten().sort().values - (torch.arange(count) + 0.5) / count).abs().max()
    assert distance < math.sqrt(math.log(2 / _SIGNIFICANCE) / (2 * count))


def assert_frequencies(classes, weights):
    """Pearson's chi-square test. A class of weight 0 must not occur."""
    counts = torch.bincount(classes.flatten().cpu(), minlength=len(weights))
    expected, possible = weights.double() / weights.sum() * classes.numel(), weights > 0
    assert counts[~possible].sum() == 0
    if possible.sum() > 1:
        statistic = ((counts - expected).square() / expected)[possible].sum()
        assert torch.special.gammaincc((possible.sum() - 1).double() / 2, statistic / 2) > _SIGNIFICANCE


def assert_independent(first, second):
    """Pairs of quantiles fill an 8 x 8 grid evenly."""
    assert_frequencies(8 * (8 * first).long() + (8 * second).long(), torch.ones(64))
