"""cross_entropy.

The forward saves its inputs and two float32 tensors for the backward. `stats` is [rows, 4], with the columns
of `formulas.RowStats`; those of ignored rows are undefined. `totals` holds the sum of the counted (not
ignored) targets' weights, and their count.

A backward may get the logits of only one shard of the vocabulary. Its scalars `first_class` and `n_classes`
then locate the shard, while `target`, `weight`, `stats` and `totals` cover the whole vocabulary.
"""
