"""A shape for each tile mode of the softmax kernels, on 4 cores with 32 KiB of NRAM each."""

# No size is a multiple of its tile.
MODES = [
    ("inner_one_tile", (7, 50)),
    ("inner_row_loop", (53, 150)),
    ("inner_column_loop", (5, 2500)),
    ("non_inner_one_tile", (2, 7, 150)),
    ("non_inner_row_loop", (5, 7, 150)),
    ("non_inner_column_loop", (5, 37, 70)),
    ("partials", (3, 5003)),
    ("partials", (1, 133, 70)),
]
