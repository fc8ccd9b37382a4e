# `make reference` writes this file.
from collections.abc import Callable
from typing import Any

from kernport.ops.attention.spec import scaled_dot_product_attention as scaled_dot_product_attention
from kernport.ops.channel_norms.activations import batch_norm as batch_norm
from kernport.ops.channel_norms.activations import instance_norm as instance_norm
from kernport.ops.channel_norms.weights import weight_norm as weight_norm
from kernport.ops.class_losses.spec import cross_entropy as cross_entropy
from kernport.ops.convolution import conv2d as conv2d
from kernport.ops.divergences.jensen_shannon import jsd as jsd
from kernport.ops.divergences.kullback_leibler import kl_div as kl_div
from kernport.ops.gated import geglu as geglu
from kernport.ops.gated import swiglu as swiglu
from kernport.ops.indexing.along_dim import gather as gather
from kernport.ops.indexing.along_dim import index_add as index_add
from kernport.ops.indexing.along_dim import index_select as index_select
from kernport.ops.indexing.along_dim import scatter as scatter
from kernport.ops.indexing.masks import masked_fill as masked_fill
from kernport.ops.indexing.masks import masked_select as masked_select
from kernport.ops.indexing.masks import triu as triu
from kernport.ops.indexing.shapes import conj_physical as conj_physical
from kernport.ops.indexing.shapes import kron as kron
from kernport.ops.indexing.shapes import select_scatter as select_scatter
from kernport.ops.indexing.shapes import vstack as vstack
from kernport.ops.indexing.shuffle import randperm as randperm
from kernport.ops.indexing.subscripts import index as index
from kernport.ops.indexing.subscripts import index_put as index_put
from kernport.ops.indexing.subscripts import nonzero as nonzero
from kernport.ops.linear_losses.class_losses import linear_cross_entropy as linear_cross_entropy
from kernport.ops.linear_losses.divergences import linear_jsd as linear_jsd
from kernport.ops.norms import add_rms_norm as add_rms_norm
from kernport.ops.norms import layer_norm as layer_norm
from kernport.ops.norms import rms_norm as rms_norm
from kernport.ops.products.matrices import addmm as addmm
from kernport.ops.products.matrices import bmm as bmm
from kernport.ops.products.matrices import mm as mm
from kernport.ops.products.matrices import mv as mv
from kernport.ops.products.scaled import scaled_mm as scaled_mm
from kernport.ops.reductions.counts import all as all
from kernport.ops.reductions.counts import any as any
from kernport.ops.reductions.counts import count_nonzero as count_nonzero
from kernport.ops.reductions.extremes import amax as amax
from kernport.ops.reductions.extremes import argmax as argmax
from kernport.ops.reductions.extremes import argmin as argmin
from kernport.ops.reductions.extremes import max as max
from kernport.ops.reductions.extremes import min as min
from kernport.ops.reductions.spreads import var_mean as var_mean
from kernport.ops.reductions.spreads import vector_norm as vector_norm
from kernport.ops.reductions.totals import mean as mean
from kernport.ops.reductions.totals import moe_sum as moe_sum
from kernport.ops.reductions.totals import prod as prod
from kernport.ops.reductions.totals import sum as sum
from kernport.ops.rotary import rope as rope
from kernport.ops.softmaxes import log_softmax as log_softmax
from kernport.ops.softmaxes import softmax as softmax
from kernport.ops.upsampling import upsample_bicubic2d_aa as upsample_bicubic2d_aa
from kernport.ops.upsampling import upsample_nearest2d as upsample_nearest2d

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
