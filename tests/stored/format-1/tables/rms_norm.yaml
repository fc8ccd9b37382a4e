# Winners of `kernport tune` on NVIDIA H100 80GB HBM3 (sm_90).
rms_norm_tiled:
- when: {groups: 1, rows: 8192, width: 2048, dtype: bfloat16/bfloat16/bfloat16/float32, layout: inner}
  META: {BLOCK_ROWS: 1, PROGRAMS_PER_CORE: 0}
  num_warps: 1
rms_norm_backward_tiled:
- when: {groups: 1, rows: 8192, width: 2048, dtype: bfloat16/bfloat16/bfloat16/float32/bfloat16/bfloat16, layout: inner}
  META: {BLOCK_ROWS: 2, PROGRAMS_PER_CORE: 2}
  num_warps: 8
  num_stages: 3
  maxnreg: 128
