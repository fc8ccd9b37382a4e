# For every MLU. A file named after an architecture, such as isa_592.yaml, goes before this one.
# Tiles are left to the pruner, which grows them to fill NRAM.

# Three stages overlap a tile's load, arithmetic and store. The exponentials keep the vector unit the busiest.
log_softmax_inner_row_loop: &pipelined
  - gen: true
    param_map: {META: {}, num_stages: stages, bottleneck: [simd]}
    stages: [1, 3]  # the last is tried first
log_softmax_backward_inner_row_loop: *pipelined
softmax_inner_row_loop: *pipelined
softmax_backward_inner_row_loop: *pipelined
log_softmax_non_inner_row_loop: *pipelined
log_softmax_backward_non_inner_row_loop: *pipelined
softmax_non_inner_row_loop: *pipelined
softmax_backward_non_inner_row_loop: *pipelined
log_softmax_inner_column_loop: *pipelined
log_softmax_backward_inner_column_loop: *pipelined
softmax_inner_column_loop: *pipelined
softmax_backward_inner_column_loop: *pipelined
log_softmax_non_inner_column_loop: *pipelined
log_softmax_backward_non_inner_column_loop: *pipelined
softmax_non_inner_column_loop: *pipelined
softmax_backward_non_inner_column_loop: *pipelined
log_softmax_partials: *pipelined
log_softmax_backward_partials: *pipelined
softmax_partials: *pipelined
softmax_backward_partials: *pipelined

log_softmax_inner_one_tile: &one_tile
  - META: {}
    bottleneck: simd
log_softmax_backward_inner_one_tile: *one_tile
softmax_inner_one_tile: *one_tile
softmax_backward_inner_one_tile: *one_tile
log_softmax_non_inner_one_tile: *one_tile
log_softmax_backward_non_inner_one_tile: *one_tile
softmax_non_inner_one_tile: *one_tile
softmax_backward_non_inner_one_tile: *one_tile
