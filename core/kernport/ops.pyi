# `make reference` writes this file.
from collections.abc import Callable
from typing import Any

from kernport.specs.attention.spec import scaled_dot_product_attention as scaled_dot_product_attention
from kernport.specs.batch_norm.activations import batch_norm as batch_norm
from kernport.specs.batch_norm.activations import instance_norm as instance_norm
from kernport.specs.batch_norm.weights import weight_norm as weight_norm
from kernport.specs.convolution.spec import conv2d as conv2d
from kernport.specs.cross_entropy.spec import cross_entropy as cross_entropy
from kernport.specs.divergences.jensen_shannon import jsd as jsd
from kernport.specs.divergences.kullback_leibler import kl_div as kl_div
from kernport.specs.gated.spec import geglu as geglu
from kernport.specs.gated.spec import swiglu as swiglu
from kernport.specs.indexing.advanced import index as index
from kernport.specs.indexing.advanced import index_put as index_put
from kernport.specs.indexing.advanced import nonzero as nonzero
from kernport.specs.indexing.along_dim import gather as gather
from kernport.specs.indexing.along_dim import index_add as index_add
from kernport.specs.indexing.along_dim import index_select as index_select
from kernport.specs.indexing.along_dim import scatter as scatter
from kernport.specs.indexing.masks import masked_fill as masked_fill
from kernport.specs.indexing.masks import masked_select as masked_select
from kernport.specs.indexing.masks import triu as triu
from kernport.specs.indexing.shapes import conj_physical as conj_physical
from kernport.specs.indexing.shapes import kron as kron
from kernport.specs.indexing.shapes import select_scatter as select_scatter
from kernport.specs.indexing.shapes import vstack as vstack
from kernport.specs.indexing.shuffle import randperm as randperm
from kernport.specs.linear_losses.cross_entropy import linear_cross_entropy as linear_cross_entropy
from kernport.specs.linear_losses.jensen_shannon import linear_jsd as linear_jsd
from kernport.specs.matmul.matrices import addmm as addmm
from kernport.specs.matmul.matrices import bmm as bmm
from kernport.specs.matmul.matrices import mm as mm
from kernport.specs.matmul.matrices import mv as mv
from kernport.specs.matmul.scaled import scaled_mm as scaled_mm
from kernport.specs.norms.spec import add_rms_norm as add_rms_norm
from kernport.specs.norms.spec import layer_norm as layer_norm
from kernport.specs.norms.spec import rms_norm as rms_norm
from kernport.specs.reductions.counts import all as all
from kernport.specs.reductions.counts import any as any
from kernport.specs.reductions.counts import count_nonzero as count_nonzero
from kernport.specs.reductions.extremes import amax as amax
from kernport.specs.reductions.extremes import argmax as argmax
from kernport.specs.reductions.extremes import argmin as argmin
from kernport.specs.reductions.extremes import max as max
from kernport.specs.reductions.extremes import min as min
from kernport.specs.reductions.statistics import var_mean as var_mean
from kernport.specs.reductions.statistics import vector_norm as vector_norm
from kernport.specs.reductions.sums import mean as mean
from kernport.specs.reductions.sums import moe_sum as moe_sum
from kernport.specs.reductions.sums import prod as prod
from kernport.specs.reductions.sums import sum as sum
from kernport.specs.rope.spec import rope as rope
from kernport.specs.softmaxes.spec import log_softmax as log_softmax
from kernport.specs.softmaxes.spec import softmax as softmax
from kernport.specs.upsampling.spec import upsample_bicubic2d_aa as upsample_bicubic2d_aa
from kernport.specs.upsampling.spec import upsample_nearest2d as upsample_nearest2d

__all__ = [
    "add_rms_norm",
    "addmm",
    "all",
    "amax",
    "any",
    "argmax",
    "argmin",
    "batch_norm",
    "bmm",
    "conj_physical",
    "conv2d",
    "count_nonzero",
    "cross_entropy",
    "gather",
    "geglu",
    "index",
    "index_add",
    "index_put",
    "index_select",
    "instance_norm",
    "jsd",
    "kl_div",
    "kron",
    "layer_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "log_softmax",
    "masked_fill",
    "masked_select",
    "max",
    "mean",
    "min",
    "mm",
    "moe_sum",
    "mv",
    "nonzero",
    "prod",
    "randperm",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "scaled_mm",
    "scatter",
    "select_scatter",
    "softmax",
    "sum",
    "swiglu",
    "triu",
    "upsample_bicubic2d_aa",
    "upsample_nearest2d",
    "var_mean",
    "vector_norm",
    "vstack",
    "weight_norm",
]

def __getattr__(name: str) -> Callable[..., Any]: ...
