# For the MI300 series. Other calls and kernels fall through to rocm.yaml.

# Without waves_per_eu, this takes one VGPR more than the 64 that allow two workgroups per CU.
# Other dtypes and layouts would spill at 64.
log_softmax_looped: &two_workgroups
  - when: {layout: inner, dtype: bfloat16}
    META: {CACHE_HINTS: true}
    waves_per_eu: 8
softmax_looped: *two_workgroups
