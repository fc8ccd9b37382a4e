"""The pointwise ops share one engine. Each has its values checked, and a few stand for all in other tests."""

import kernport

POINTWISE_OPS = [op.name for op in kernport.list_ops(family="pointwise")]
_REPRESENTATIVES = ("adam_step", "add", "arange_like", "bitwise_and", "copy", "gelu", "lt", "pow", "where")
DISTINCT_OPS = [op for op in kernport.ops.__all__ if op not in POINTWISE_OPS or op in _REPRESENTATIVES]
