"""Generic reduction kernels, specialized for each op by a small `Combiner`."""
