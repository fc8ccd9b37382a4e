# Winners of `kernport tune` on NVIDIA H100 80GB HBM3 (sm_90).
argmax_split:
- when: {rows: 4096, width: 4096, dtype: float32/int64, layout: inner}
  META: {BLOCK: 512, PROGRAMS_PER_CORE: 0, RUN: 128, STEPS: 64, UNROLL: 4, PARTS_PER_CORE: 4, CACHE_HINTS: true}
  num_warps: 4
  maxnreg: 64
