# For every NVIDIA GPU. A file named after an architecture, such as sm_90.yaml, takes precedence over this one.

# One program per SM, so that all the rows that wait for their second pass fit in L2.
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

# The persistent programs are too few to hide memory latency, so each prefetches its next two tiles.
# With more registers, they would not all be resident at once.
layer_norm_backward_tiled: &prefetching
  - META: {}
    num_stages: 3
    maxnreg: 128
rms_norm_backward_tiled: *prefetching
add_rms_norm_backward_tiled: *prefetching

# A plain scaled copy is fastest with at most two vectors per thread.
kl_div_backward_blocks:
  - META: {}
    num_warps: 4

# Fused with the statistics' pass, the gradient's pass finds much of each row in L2.
# With more warps to a long row, fewer rows compete for it.
linear_cross_entropy_chunked:
  - META: {FUSED_ROWS: true}
  - {META: &long_rows {FUSED_ROWS: true, BLOCK_N: 8192}, when: {width: 131072}}
  - {META: *long_rows, when: {width: 262144}}
  - {META: *long_rows, when: {width: 524288}}

# The matrix is read once, so it need not stay in the cache.
mv_streamed:
  - META: {CACHE_HINTS: true}
