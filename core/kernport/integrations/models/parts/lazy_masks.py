"""What transformers' mask interface returns in place of a tokens-by-tokens mask.

`varlen_attention` reads only its pattern. For any other code it is stock's mask, which is built on first use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only

from kernport.nn.stock import home_of
from kernport.specs.linear_losses.ignored import can_count

MASKING = "transformers.masking_utils"
_WINDOWS = {"sliding_window_overlay": 0, "sliding_window_bidirectional_overlay": 1}
"""What to add to each one's size, for the distance at which it hides a key."""


class Pattern(NamedTuple):
    is_causal: bool
    window: int | None
    documents: Tensor | None
    """[batch, tokens]: each token's document, counted from 0 in each row."""


def _terms(function: Any) -> list[tuple[str, dict[str, Any]]]:
    """The name and closure of each mask function in a conjunction. Another library's has no name."""
    if home_of(function) != MASKING:
        return [("", {})]
    name, cells = function.__qualname__.partition(".")[0], function.__closure__ or ()
    closure = dict(zip(function.__code__.co_freevars, (cell.cell_contents for cell in cells), strict=True))
    if name == "and_masks":
        return [term for each in closure["mask_functions"] for term in _terms(each)]
    if name == "remap_positions_for_packed_sequence":  # in a document, positions differ as indices do
        return [("by_position", {}), *_terms(closure["mask_function"])]
    return [(name, closure)]


def is_square(arguments: dict[str, Any]) -> bool:
    """Whether the keys are these very tokens, and no cache has earlier ones or room for later ones."""
    rows, length, padding = arguments["batch_size"], arguments["q_length"], arguments.get("attention_mask")
    sizes = rows, length, arguments["kv_length"], arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
    return (
        all(type(each) is int for each in sizes)
        and sizes[2:] == (length, 0, 0)
        and rows * length > 0
        and (padding is None or (padding.shape == (rows, length) and padding.dtype == torch.bool))
    )


def read_pattern(arguments: dict[str, Any]) -> Pattern | None:
    """None for a mask that has any other term, such as chunks or an image's block."""
    terms = _terms(arguments["mask_function"])
    found = dict(terms)
    if len(found) < len(terms) or arguments.get("use_vmap"):  # that marks a model's own terms
        return None
    is_causal = found.pop("causal_mask_function", None) is not None
    found.pop("bidirectional_mask_function", None)
    documents = found.pop("packed_sequence_mask_function", {}).get("packed_sequence_mask")
    if documents is not None:
        found.pop("by_position", None)
        if documents.shape != (arguments["batch_size"], arguments["q_length"]):
            return None
    name = "sliding_window_overlay" if is_causal else "sliding_window_bidirectional_overlay"
    window = found.pop(name)["sliding_window"] + _WINDOWS[name] if name in found else None
    is_known = not found and (window is None or (type(window) is int and window > 0))
    return Pattern(is_causal, window, documents) if is_known else None


def cumulative_lengths(pattern: Pattern, rows: int, length: int, device: torch.device) -> Tensor:
    """Of the flattened batch. Packed rows get a sequence for each token, of which most are empty.

    So the host need not count the documents, and a compiled layer sees one shape for every packing.
    """
    starts = torch.arange(0, (rows + 1) * length, length, dtype=torch.int32, device=device)
    if pattern.documents is None:
        return starts
    documents = (pattern.documents + starts[:-1, None]).flatten()
    return torch.searchsorted(documents, torch.arange(rows * length + 1, device=device), out_int32=True)


def sdpa_needs_mask(stock: Any, arguments: dict[str, Any]) -> bool:
    """Stock decides, and reads any padding to do so. With this function, it builds no mask that is large."""
    return stock(**arguments | {"mask_function": lambda *indices: indices[0] >= 0}) is not None


def _is_really_needed(documents: Tensor | None, stock: Any, arguments: dict[str, Any]) -> bool:
    if documents is None:
        return sdpa_needs_mask(stock, arguments)
    may_be_packed = not can_count(documents) or bool(documents.any())
    return may_be_packed or sdpa_needs_mask(stock, arguments | {"allow_is_causal_skip": True})


def _of_plain(method: str) -> Any:
    return lambda mask, *args, **kwargs: getattr(mask.plain(), method)(*args, **kwargs)


class LazyMask(Tensor):
    is_causal: bool
    window: int | None
    cu_seqlens: Tensor
    key_mask: Tensor | None
    rows: int
    length: int
    is_needed: bool
    """Otherwise stock has no mask, and the attention module tells SDPA whether to be causal."""
    ask: Callable[[], bool] | None
    """Finds that out with a sync, where it was only assumed."""
    build: Callable[[], Tensor]
    dense: Tensor | None
    """Once it is built, other code may have changed it, so the pattern no longer holds."""

    @staticmethod
    def __new__(
        cls,
        pattern: Pattern,
        dtype: torch.dtype,
        stock: Any,
        arguments: dict[str, Any],
        is_needed: bool = True,
        is_assumed: bool = False,
    ) -> "LazyMask":
        rows, length, device = arguments["batch_size"], arguments["q_length"], arguments["device"]
        shape, padding = (rows, 1, length, length), arguments.get("attention_mask")
        mask: LazyMask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        if padding is not None:  # the caller may reuse its own
            padding = padding.clone(memory_format=torch.contiguous_format)
        mask.is_causal, mask.window, mask.rows, mask.length = pattern.is_causal, pattern.window, rows, length
        mask.cu_seqlens = cumulative_lengths(pattern, rows, length, device)
        arguments = arguments | {"attention_mask": padding}
        mask.is_needed = is_needed
        mask.ask = partial(_is_really_needed, pattern.documents, stock, arguments) if is_assumed else None
        mask.key_mask = padding.view(-1) if is_needed and padding is not None else None
        no_skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        mask.build, mask.dense = partial(stock, **arguments | no_skips), None
        return mask

    def plain(self) -> Tensor:
        if self.dense is None:
            self.dense = self.build()
        return self.dense

    def stock_has_one(self) -> bool:
        if not is_compiling() and self.ask is not None:
            self.is_needed, self.ask = self.ask(), None
        return self.is_needed

    def for_attention(self) -> Tensor | None:
        return self.plain() if self.dense is not None or self.stock_has_one() else None

    # These bypass the dispatcher.
    data_ptr, numpy, tolist = map(_of_plain, ("data_ptr", "numpy", "tolist"))
    __deepcopy__, __reduce_ex__ = map(_of_plain, ("__deepcopy__", "__reduce_ex__"))

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default:  # as a checkpoint does to its arguments
            return args[0]
        args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return function(*args, **kwargs)
