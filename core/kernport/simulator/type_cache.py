"""Triton's interpreter spends half its time on building the same few types and shapes again."""

from typing import Any

import triton.language as tl
from triton.runtime import interpreter

# By the types' names, because not every type can be hashed.
_blocks: dict[tuple[str, str], dict[str, Any]] = {}
_tensors: dict[str, dict[str, Any]] = {}
_numpy_dtypes: dict[str, Any] = {}


def reuse_types() -> None:
    """Patches `tl.block_type`, `tl.tensor` and the interpreter's module, which the caller restores."""
    build_block, build_tensor = tl.block_type.__init__, tl.tensor.__init__
    find_numpy_dtype = interpreter._get_np_dtype

    def block(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, repr([getattr(size, "value", size) for size in shape])
        if key in _blocks:
            vars(self).update(_blocks[key], element_ty=element_ty)
        else:
            build_block(self, element_ty, shape)
            _blocks[key] = dict(vars(self))

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name in _tensors:
            vars(self).update(_tensors[type.name], handle=handle, type=type, dtype=type.scalar)
        else:
            build_tensor(self, handle, type)
            _tensors[type.name] = vars(self) | {"handle": None}

    def numpy_dtype(type: Any) -> Any:
        if type.name not in _numpy_dtypes:
            _numpy_dtypes[type.name] = find_numpy_dtype(type)
        return _numpy_dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_dtype
