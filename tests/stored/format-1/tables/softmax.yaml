# Winners of `kernport tune` on NVIDIA H100 80GB HBM3 (sm_90).
softmax_resident:
- when: {groups: 1, rows: 4096, width: 1024, dtype: bfloat16, layout: inner}
  META: {BLOCK_N: 128, HELD: 4}
  num_warps: 1
- when: {groups: 1, rows: 2048, width: 65536, dtype: bfloat16, layout: inner-unaligned}
  META: {BLOCK_N: 8192, HELD: 2}
  num_warps: 16
  maxnreg: 64
softmax_backward_resident:
- when: {groups: 1, rows: 4096, width: 1024, dtype: bfloat16, layout: inner}
  META: {BLOCK_N: 128, HELD: 4}
  num_warps: 1
- when: {groups: 1, rows: 2048, width: 65536, dtype: bfloat16, layout: inner-unaligned}
  META: {BLOCK_N: 16384, HELD: 2}
  num_warps: 32
  maxnreg: 64
