"""The reductions. They share their stages' form, and the kernels of one engine."""
