"""cross_entropy.

The forward hands its backward the inputs and two float32 tensors. `stats` is [rows, 4]: the largest capped
logit, the logarithm of the sum of exp(logit - largest), the total weight of the row's smoothed target, and
the target's capped logit. `totals` is the sum of the counted targets' weights, and their count. Ignored rows'
`stats` mean nothing.

A backward may get the logits of only one shard of the classes. Its kernel's scalars `first_class` and
`n_classes` then say which of how many, and `target`, `weight`, `stats` and `totals` are those of the whole.
"""
