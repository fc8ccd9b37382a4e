"""Samples of the ops that take masks, and of those that only copy or generate elements."""

from math import inf

import torch

from kernport.specs.sampling import error, integers, sample, shifted

MASKED_FILL = [
    sample("a loose end", lambda make: (make(7, 37), make(7, 37) > 0, -inf)),
    sample("both broadcast, a tensor value", lambda make: (make(3, 1, 32), make(4, 32) > 0, make())),
    sample("int64, transposed", lambda make: (integers(make, torch.int64, 9, 5).t(), make(5, 1) > 0, 2**40)),
]
MASKED_FILL_ERRORS = [
    error("a mask of floats", lambda make: (make(4, 8), make(4, 8), 0.0)),
    error("a value out of range", lambda make: (make(4, 8).half(), make(4, 8) > 0, -1e9)),
]
MASKED_SELECT = [
    sample("several tiles", lambda make: (make(3, 1700), make(3, 1700) > 4)),
    sample("both broadcast", lambda make: (make(2, 1, 3, 1), make(3, 1, 4) > 0)),
    sample("a mask of one element", lambda make: (make(5, 7), make() < inf), upstream="broadcast"),
]
MASKED_SELECT_ERRORS = [error("no common shape", lambda make: (make(4, 8), make(4, 7) > 0))]
TRIU = [
    sample("square", lambda make: (make(48, 48),)),
    sample("batched, below", lambda make: (make(2, 3, 9, 5), -2), upstream="transposed"),
    sample("bool, transposed", lambda make: ((make(20, 7) > 0).t(), 3)),
]
TRIU_ERRORS = [error("a vector", lambda make: (make(8),))]
SELECT_SCATTER = [
    sample("a row", lambda make: (make(5, 32), make(32), 0, -2)),
    sample("the last dim, unaligned", lambda make: (shifted(make, 3, 4, 5), make(4, 3).t(), -1, 1)),
]
SELECT_SCATTER_ERRORS = [error("index out of range", lambda make: (make(4, 8), make(8), 0, 4))]
VSTACK = [
    sample("matrices and a vector", lambda make: ([make(3, 21), make(21), make(21, 4).t()],)),
    sample(
        "promoted", lambda make: ((integers(make, torch.int8, 2, 3, 8), make(1, 3, 8), make(2, 3, 8) > 0),)
    ),
]
VSTACK_ERRORS = [error("another width", lambda make: ([make(2, 8), make(2, 7)],))]
CAT = [
    sample("odd lengths", lambda make: ([make(5), shifted(make, 2100), make(1)],)),
    sample(
        "halves of transposed heads",
        lambda make: ((make(2, 3, 5, 16), make(2, 5, 3, 32).transpose(1, 2)[..., :16]), -1),
        upstream="strided",
    ),
    sample("a middle dim, mixed strides", lambda make: ([make(2, 3, 7), make(2, 7, 4).mT, make(2, 1, 7)], 1)),
    sample("transposed alike", lambda make: ([make(2, 5, 3, w).transpose(1, 2) for w in (8, 16, 8)], 3)),
    sample("many", lambda make: ([make(2, 1 + number % 4) for number in range(11)], 1)),
    sample("channels last", lambda make: ([make(2, 3, 4, c).movedim(-1, 1) for c in (8, 2, 6)], 1)),
    sample("promoted", lambda make: ([integers(make, torch.int8, 3, 2), make(3, 8), make(3, 1) > 0], 1)),
    sample("empty pieces", lambda make: ([make(0), make(3, 2), make(3, 0)], -1)),
    sample("pairs", lambda make: ([make(3, 5, 16, 1), make(5, 3, 16, 2).transpose(0, 1)[..., 1:]], -1)),
    sample("triples", lambda make: ([make(1100, 1), shifted(make, 1100, 1), make().expand(1100, 1)], 1)),
    sample("quadruples", lambda make: ([make(3, 7, 1), *make(3, 7, 3).split(1, 2)], 2)),
]
CAT_ERRORS = [
    error("another height", lambda make: ([make(2, 8), make(3, 8)], 1)),
    error("another rank", lambda make: ([make(2, 8), make(8)],)),
    error("a scalar", lambda make: ([make(2), make()],)),
    error("dim out of range", lambda make: ([make(2, 8)], 2)),
]
FLIP = [
    sample("the last dim", lambda make: (make(5, 37), [-1])),
    sample("whole vectors of two dims", lambda make: (make(3, 2, 4, 16), (0, 2)), upstream="strided"),
    sample("bools, a transposed slice", lambda make: ((make(9, 12) > 0).t()[::2], [0, 1])),
]
FLIP_ERRORS = [
    error("a repeated dim", lambda make: (make(4, 8), [1, -1])),
    error("dim out of range", lambda make: (make(4, 8), [2])),
]
PAD = [
    sample("images", lambda make: (make(2, 5, 6, 7), (1, 2, 3, 0))),
    sample("whole vectors, a value", lambda make: (make(3, 5, 32), (16, -8, -1, 2), "constant", -1.5)),
    sample(
        "channels last", lambda make: (make(2, 4, 5, 8).movedim(-1, 1), (1, 1, 2, 2)), upstream="broadcast"
    ),
    sample("only crops, transposed", lambda make: (make(9, 7).t(), (-2, -1))),
    sample(
        "integers, every dim",
        lambda make: (integers(make, torch.int64, 2, 2, 3, 2, 2), (1, 0) * 5, "constant", -100),
    ),
    sample("reflect", lambda make: (make(2, 3, 5, 6), (5, 2, -1, 3), "reflect")),
    sample("replicate", lambda make: (make(2, 2, 3, 4, 8).movedim(-1, 1), (6, 0, 1, 2, 0, 1), "replicate")),
    sample("circular", lambda make: (shifted(make, 3, 4, 8), (8, 3, -1, 2), "circular")),
]
PAD_ERRORS = [
    error("an odd count", lambda make: (make(4, 8), (1, 1, 1))),
    error("crops too much", lambda make: (make(4, 8), (-9, 3))),
    error("reflects too far", lambda make: (make(4, 8), (8, 0), "reflect")),
    error("a value out of range", lambda make: (integers(make, torch.int8, 4), (1, 1), "constant", 300)),
]
KRON = [
    sample("matrices", lambda make: (make(3, 5), make(6, 4).t())),
    sample("three dims", lambda make: (make(2, 3, 2), make(3, 2, 3))),
    sample("a long vector of integers", lambda make: (make(2, 3), integers(make, torch.int8, 272))),
]
CONJ_PHYSICAL = [
    sample("a loose end", lambda make: (torch.complex(make(7, 9).real.float(), make(7, 9).real.float()),)),
    sample("transposed", lambda make: ((make(8, 20) * (1 + 2j)).to(torch.complex64).t(),)),
]
RANDPERM = [
    sample("one", lambda make: (1, {"device": make().device})),
    sample("int32", lambda make: (300, {"dtype": torch.int32, "device": make().device})),
]
RANDPERM_ERRORS = [error("a negative count", lambda make: (-1, {"device": make().device}))]
