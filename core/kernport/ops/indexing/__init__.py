"""The indexing and shape ops. Their gradients are made of one another."""

from kernport.ops.indexing.along_dim import gather, index_add, index_select, scatter
from kernport.ops.indexing.masks import masked_fill, masked_select, triu
from kernport.ops.indexing.shapes import conj_physical, kron, select_scatter, vstack
from kernport.ops.indexing.shuffle import randperm
from kernport.ops.indexing.subscripts import index, index_put, nonzero

__all__ = [
    "conj_physical", "gather", "index", "index_add", "index_put", "index_select", "kron", "masked_fill",
    "masked_select", "nonzero", "randperm", "scatter", "select_scatter", "triu", "vstack",
]  # fmt: skip
