# These numbers only show the format. `kernport tune --export` writes a table of measured ones.
geglu_blocks:
  - META: {BLOCK_N: 512}
    num_warps: 2
geglu_backward_blocks:
  - META: {BLOCK_N: 1024}
    num_warps: 32  # too many for 64 lanes, which the ROCm plugin's pruner still corrects
