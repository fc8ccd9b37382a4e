"""Order-preserving integer keys, and the words that hold a key and its column.

A word has the key in its high half and the column in its low half, so one signed comparison orders by value
and then by column: no two words are equal, and any sorting network is stable. A 64-bit key fills its word,
and its column travels beside it (`PAIRED`).

`flip` is -1 for descending order, which inverts the keys, and 0 for ascending order.
"""

import triton
import triton.language as tl


@triton.jit
def _sign_bit(dtype: tl.constexpr) -> tl.tensor:
    """Sign-extended to 32 bits."""
    return tl.full([1, 1], -(1 << (dtype.primitive_bitwidth - 1)), tl.int32)


@triton.jit
def _nan_key(dtype: tl.constexpr) -> tl.tensor:
    """One above infinity's bits."""
    return ~_sign_bit(dtype) - (1 << dtype.fp_mantissa_width) + 2


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    """An int32 or int64 in the values' order. All NaNs get one key, the largest, and both zeros get 0."""
    if x.dtype.is_floating():
        bits = x.to(tl.int32 if x.dtype == tl.float32 else tl.int16, bitcast=True).to(tl.int32)
        magnitude, nan = bits & ~_sign_bit(x.dtype), _nan_key(x.dtype)
        return tl.where(magnitude >= nan, nan, tl.where(bits < 0, -magnitude, magnitude))
    elif x.dtype == tl.int64:
        return x
    else:
        return x.to(tl.int32)


@triton.jit
def to_value(keys: tl.tensor, sources: tl.tensor, mask: tl.tensor, ANY_MASKS: tl.constexpr) -> tl.tensor:
    """The inverse of `to_key`. Zeros and NaNs are read again from `sources`, for their own bits."""
    dtype: tl.constexpr = sources.dtype.element_ty
    if not dtype.is_floating():
        return keys.to(dtype)
    elif ANY_MASKS:
        bits = tl.where(keys < 0, -keys | _sign_bit(dtype), keys)
        values = bits.to(tl.int32 if dtype == tl.float32 else tl.int16).to(dtype, bitcast=True)
        return tl.load(sources, mask & ((keys == 0) | (keys == _nan_key(dtype))), values)
    else:
        return tl.load(sources)


@triton.jit
def largest(like: tl.tensor) -> tl.tensor:
    """The largest integer of this tile's dtype, with which a tile is padded."""
    return tl.full([1, 1], (1 << (like.dtype.primitive_bitwidth - 1)) - 1, like.dtype)


@triton.jit
def pack(keys: tl.tensor, cols: tl.tensor, WORD: tl.constexpr, PAIRED: tl.constexpr) -> tl.tensor:
    """A 32-bit word keeps only the low 16 bits of its column."""
    if PAIRED:
        return keys.to(WORD)
    elif tl.int32 == WORD:
        return (keys << 16) | (cols & 0xFFFF).to(WORD)
    else:
        return (keys.to(WORD) << 32) | cols.to(tl.uint32).to(WORD)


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
