# For the MI300 series. Other calls and kernels fall through to rocm.yaml.

# Left alone, this compiles to one VGPR more than the 64 that let a second workgroup onto the CU.
# Other dtypes and layouts would spill at 64.
log_softmax_looped: &two_workgroups
  - when: {layout: inner, dtype: bfloat16}
    META: {CACHE_HINTS: true}
    waves_per_eu: 8
softmax_looped: *two_workgroups
