"""Order-preserving integer keys, and the words that hold a key and its column.

A word has the key in its high half and the column in its low half, so one signed comparison orders by value
and then by column: no two words are equal, and any sorting network is stable. A 64-bit key fills its word,
and its column travels beside it (`PAIRED`).

`flip` is -1 for descending order, which inverts the keys, and 0 for ascending order.
"""

import triton
import triton.language as tl


@triton.jit
def _nan_key(like: tl.tensor) -> tl.tensor:
    """One above the bits of infinity in this float's dtype."""
    if like.dtype == tl.float32:
        return 0x7F800001
    elif like.dtype == tl.bfloat16:
        return 0x7F81
    else:
        return 0x7C01


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    """An int32 or int64 in the values' order. All NaNs get one key, the largest, and both zeros get 0."""
    if x.dtype.is_floating():
        bits = x.to(tl.int32 if x.dtype == tl.float32 else tl.int16, bitcast=True).to(tl.int32)
        magnitude = tl.minimum(bits & (0x7FFFFFFF if x.dtype == tl.float32 else 0x7FFF), _nan_key(x))
        return tl.where((bits < 0) & (magnitude < _nan_key(x)), -magnitude, magnitude)
    elif x.dtype == tl.int64:
        return x
    else:
        return x.to(tl.int32)


@triton.jit
def to_value(keys: tl.tensor, like_ptr: tl.tensor) -> tl.tensor:
    """The inverse of `to_key`, but for the keys that `is_shared` names."""
    if like_ptr.dtype.element_ty == tl.float32:
        return (tl.abs(keys) | (keys & -0x80000000)).to(tl.int32).to(tl.float32, bitcast=True)
    elif like_ptr.dtype.element_ty.is_floating():
        return (tl.abs(keys) | (keys & -0x8000)).to(tl.int16).to(like_ptr.dtype.element_ty, bitcast=True)
    else:
        return keys.to(like_ptr.dtype.element_ty)


@triton.jit
def is_shared(keys: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Whether floats with different bits have this key."""
    return (keys == 0) | (keys == _nan_key(like))


@triton.jit
def largest(like: tl.tensor) -> tl.tensor:
    """The largest int32 or int64, with which a tile is padded."""
    return tl.full([1, 1], 0x7FFFFFFF if like.dtype == tl.int32 else 0x7FFFFFFFFFFFFFFF, like.dtype)


@triton.jit
def pack(keys: tl.tensor, cols: tl.tensor, WIDE: tl.constexpr, PAIRED: tl.constexpr) -> tl.tensor:
    """A `WIDE` word has 64 bits. One of 32 keeps only the low 16 bits of its column."""
    if PAIRED:
        return keys.to(tl.int64)
    elif WIDE:
        return (keys.to(tl.int64) << 32) | cols.to(tl.uint32).to(tl.int64)
    else:
        return (keys << 16) | (cols & 0xFFFF).to(tl.int32)


@triton.jit
def unpack(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys and the columns of words that are not `PAIRED`."""
    if words.dtype == tl.int32:
        return words >> 16, words & 0xFFFF
    else:
        return (words >> 32).to(tl.int32), words.to(tl.int32)


@triton.jit
def precedes(
    words: tl.tensor, cols: tl.tensor, other_words: tl.tensor, other_cols: tl.tensor, PAIRED: tl.constexpr
) -> tl.tensor:
    if PAIRED:
        return (words < other_words) | ((words == other_words) & (cols < other_cols))
    else:
        return words < other_words
