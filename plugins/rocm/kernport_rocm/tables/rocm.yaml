# For every AMD GPU. A file named after an architecture, such as gfx942.yaml, takes precedence over this one.

# Streaming stores keep the output from evicting the rows that wait for their second pass.
log_softmax_looped: &looped
  - META: {CACHE_HINTS: true}
log_softmax_backward_looped: *looped
softmax_looped: *looped
softmax_backward_looped: *looped

log_softmax_split: &split
  - META: {PARTS_IN_OUTPUT: true}
log_softmax_backward_split: *split
softmax_split: *split
softmax_backward_split: *split

# Each program adds a partial to reduce. With up to 304 CUs, fewer programs per CU still balance the load.
jsd_blocks:
  - META: {PROGRAMS_PER_CORE: 32}
