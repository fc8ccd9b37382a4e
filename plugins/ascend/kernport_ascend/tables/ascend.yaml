# For every NPU. A file named after a chip, such as Ascend910B4.yaml, takes precedence over this one.
# Tiles are left to the pruner, which grows them to fill the unified buffer.

# Double buffering overlaps the copies with the arithmetic. Without it, a longer row is read only once.
# `kernport tune` times both.
softmax_core_share: &either_buffering
  - {META: {}, num_stages: 2}
  - {META: {}, num_stages: 1}
softmax_backward_core_share: *either_buffering
log_softmax_core_share: *either_buffering
log_softmax_backward_core_share: *either_buffering
