# For every NVIDIA GPU. A file named after an architecture, such as sm_90.yaml, goes before this one.

# All of an SM for one program: the rows that wait for their second pass then fit in L2 together.
log_softmax_looped: &looped
  - META: {CACHE_HINTS: true}
    num_warps: 32
    maxnreg: 64
log_softmax_backward_looped: *looped
softmax_looped: *looped
softmax_backward_looped: *looped

log_softmax_split: &split
  - META: {PARTS_IN_OUTPUT: true}
    num_warps: 8
log_softmax_backward_split: *split
softmax_split: *split
softmax_backward_split: *split

# Few programs hold the sums, too few to hide memory's latency, so each prefetches its next two tiles.
# With more registers, they would not all be resident at once.
layer_norm_backward_tiled: &prefetching
  - META: {}
    num_stages: 3
    maxnreg: 128
rms_norm_backward_tiled: *prefetching
add_rms_norm_backward_tiled: *prefetching

# A plain scaled copy is fastest with at most two vectors a thread.
kl_div_backward_blocks:
  - META: {}
    num_warps: 4

# The gradient's pass then finds much of each row in L2.
linear_cross_entropy_chunked:
  - META: {FUSED_ROWS: true}

# The matrix is read once.
mv_streamed:
  - META: {CACHE_HINTS: true}
