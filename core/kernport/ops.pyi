# `make reference` writes this file.
from collections.abc import Callable
from typing import Any

from kernport.specs.attention.spec import scaled_dot_product_attention as scaled_dot_product_attention
from kernport.specs.attention.varlen import varlen_attention as varlen_attention
from kernport.specs.batch_norm.activations import batch_norm as batch_norm
from kernport.specs.batch_norm.activations import instance_norm as instance_norm
from kernport.specs.batch_norm.weights import weight_norm as weight_norm
from kernport.specs.convolution.spec import conv2d as conv2d
from kernport.specs.cross_entropy.spec import cross_entropy as cross_entropy
from kernport.specs.divergences.jensen_shannon import jsd as jsd
from kernport.specs.divergences.kullback_leibler import kl_div as kl_div
from kernport.specs.experts.grouped_mm import grouped_mm as grouped_mm
from kernport.specs.experts.moe import moe_experts as moe_experts
from kernport.specs.gated.mlp_activation import mlp_activation as mlp_activation
from kernport.specs.gated.spec import geglu as geglu
from kernport.specs.gated.spec import swiglu as swiglu
from kernport.specs.indexing.advanced import index as index
from kernport.specs.indexing.advanced import index_put as index_put
from kernport.specs.indexing.advanced import nonzero as nonzero
from kernport.specs.indexing.along_dim import gather as gather
from kernport.specs.indexing.along_dim import index_add as index_add
from kernport.specs.indexing.along_dim import index_select as index_select
from kernport.specs.indexing.along_dim import scatter as scatter
from kernport.specs.indexing.along_dim import scatter_add as scatter_add
from kernport.specs.indexing.concatenation import cat as cat
from kernport.specs.indexing.concatenation import vstack as vstack
from kernport.specs.indexing.embedding import embedding as embedding
from kernport.specs.indexing.masks import masked_fill as masked_fill
from kernport.specs.indexing.masks import masked_select as masked_select
from kernport.specs.indexing.masks import triu as triu
from kernport.specs.indexing.padding import pad as pad
from kernport.specs.indexing.shapes import conj_physical as conj_physical
from kernport.specs.indexing.shapes import flip as flip
from kernport.specs.indexing.shapes import kron as kron
from kernport.specs.indexing.shapes import select_scatter as select_scatter
from kernport.specs.indexing.shuffle import randperm as randperm
from kernport.specs.linear_losses.cross_entropy import linear_cross_entropy as linear_cross_entropy
from kernport.specs.linear_losses.jensen_shannon import linear_jsd as linear_jsd
from kernport.specs.linear_losses.token_logprobs import token_logprobs as token_logprobs
from kernport.specs.linears.gated_mlp import gated_mlp as gated_mlp
from kernport.specs.linears.linears import linears as linears
from kernport.specs.matmul.matrices import addmm as addmm
from kernport.specs.matmul.matrices import bmm as bmm
from kernport.specs.matmul.matrices import mm as mm
from kernport.specs.matmul.matrices import mv as mv
from kernport.specs.matmul.scaled import scaled_mm as scaled_mm
from kernport.specs.norms.spec import add_rms_norm as add_rms_norm
from kernport.specs.norms.spec import layer_norm as layer_norm
from kernport.specs.norms.spec import rms_norm as rms_norm
from kernport.specs.optimizers.adamw import fused_adamw as fused_adamw
from kernport.specs.optimizers.total_norm import total_norm as total_norm
from kernport.specs.pointwise.activations import elu as elu
from kernport.specs.pointwise.activations import elu_backward as elu_backward
from kernport.specs.pointwise.activations import gelu as gelu
from kernport.specs.pointwise.activations import gelu_backward as gelu_backward
from kernport.specs.pointwise.activations import hardsigmoid as hardsigmoid
from kernport.specs.pointwise.activations import hardsigmoid_backward as hardsigmoid_backward
from kernport.specs.pointwise.activations import hardswish as hardswish
from kernport.specs.pointwise.activations import hardswish_backward as hardswish_backward
from kernport.specs.pointwise.activations import hardtanh as hardtanh
from kernport.specs.pointwise.activations import hardtanh_backward as hardtanh_backward
from kernport.specs.pointwise.activations import leaky_relu as leaky_relu
from kernport.specs.pointwise.activations import leaky_relu_backward as leaky_relu_backward
from kernport.specs.pointwise.activations import relu as relu
from kernport.specs.pointwise.activations import sigmoid as sigmoid
from kernport.specs.pointwise.activations import sigmoid_backward as sigmoid_backward
from kernport.specs.pointwise.activations import silu as silu
from kernport.specs.pointwise.activations import silu_backward as silu_backward
from kernport.specs.pointwise.activations import softplus as softplus
from kernport.specs.pointwise.activations import softplus_backward as softplus_backward
from kernport.specs.pointwise.activations import tanh_backward as tanh_backward
from kernport.specs.pointwise.activations import threshold as threshold
from kernport.specs.pointwise.activations import threshold_backward as threshold_backward
from kernport.specs.pointwise.adam import adam_step as adam_step
from kernport.specs.pointwise.arithmetic import abs as abs
from kernport.specs.pointwise.arithmetic import add as add
from kernport.specs.pointwise.arithmetic import addcdiv as addcdiv
from kernport.specs.pointwise.arithmetic import addcmul as addcmul
from kernport.specs.pointwise.arithmetic import ceil as ceil
from kernport.specs.pointwise.arithmetic import clamp as clamp
from kernport.specs.pointwise.arithmetic import copysign as copysign
from kernport.specs.pointwise.arithmetic import div as div
from kernport.specs.pointwise.arithmetic import floor as floor
from kernport.specs.pointwise.arithmetic import floor_divide as floor_divide
from kernport.specs.pointwise.arithmetic import fmax as fmax
from kernport.specs.pointwise.arithmetic import fmin as fmin
from kernport.specs.pointwise.arithmetic import fmod as fmod
from kernport.specs.pointwise.arithmetic import lerp as lerp
from kernport.specs.pointwise.arithmetic import maximum as maximum
from kernport.specs.pointwise.arithmetic import minimum as minimum
from kernport.specs.pointwise.arithmetic import mul as mul
from kernport.specs.pointwise.arithmetic import neg as neg
from kernport.specs.pointwise.arithmetic import pow as pow
from kernport.specs.pointwise.arithmetic import reciprocal as reciprocal
from kernport.specs.pointwise.arithmetic import remainder as remainder
from kernport.specs.pointwise.arithmetic import round as round
from kernport.specs.pointwise.arithmetic import sign as sign
from kernport.specs.pointwise.arithmetic import sub as sub
from kernport.specs.pointwise.arithmetic import trunc as trunc
from kernport.specs.pointwise.fills import arange_like as arange_like
from kernport.specs.pointwise.fills import copy as copy
from kernport.specs.pointwise.fills import fill as fill
from kernport.specs.pointwise.logic import bitwise_and as bitwise_and
from kernport.specs.pointwise.logic import bitwise_left_shift as bitwise_left_shift
from kernport.specs.pointwise.logic import bitwise_not as bitwise_not
from kernport.specs.pointwise.logic import bitwise_or as bitwise_or
from kernport.specs.pointwise.logic import bitwise_right_shift as bitwise_right_shift
from kernport.specs.pointwise.logic import bitwise_xor as bitwise_xor
from kernport.specs.pointwise.logic import eq as eq
from kernport.specs.pointwise.logic import ge as ge
from kernport.specs.pointwise.logic import gt as gt
from kernport.specs.pointwise.logic import isinf as isinf
from kernport.specs.pointwise.logic import isnan as isnan
from kernport.specs.pointwise.logic import le as le
from kernport.specs.pointwise.logic import logical_and as logical_and
from kernport.specs.pointwise.logic import logical_not as logical_not
from kernport.specs.pointwise.logic import logical_or as logical_or
from kernport.specs.pointwise.logic import logical_xor as logical_xor
from kernport.specs.pointwise.logic import lt as lt
from kernport.specs.pointwise.logic import ne as ne
from kernport.specs.pointwise.logic import signbit as signbit
from kernport.specs.pointwise.logic import where as where
from kernport.specs.pointwise.transcendental import acos as acos
from kernport.specs.pointwise.transcendental import acosh as acosh
from kernport.specs.pointwise.transcendental import asin as asin
from kernport.specs.pointwise.transcendental import asinh as asinh
from kernport.specs.pointwise.transcendental import atan as atan
from kernport.specs.pointwise.transcendental import atan2 as atan2
from kernport.specs.pointwise.transcendental import atanh as atanh
from kernport.specs.pointwise.transcendental import cos as cos
from kernport.specs.pointwise.transcendental import cosh as cosh
from kernport.specs.pointwise.transcendental import erf as erf
from kernport.specs.pointwise.transcendental import erfc as erfc
from kernport.specs.pointwise.transcendental import erfinv as erfinv
from kernport.specs.pointwise.transcendental import exp as exp
from kernport.specs.pointwise.transcendental import exp2 as exp2
from kernport.specs.pointwise.transcendental import expm1 as expm1
from kernport.specs.pointwise.transcendental import hypot as hypot
from kernport.specs.pointwise.transcendental import log as log
from kernport.specs.pointwise.transcendental import log10 as log10
from kernport.specs.pointwise.transcendental import log1p as log1p
from kernport.specs.pointwise.transcendental import log2 as log2
from kernport.specs.pointwise.transcendental import rsqrt as rsqrt
from kernport.specs.pointwise.transcendental import sin as sin
from kernport.specs.pointwise.transcendental import sinh as sinh
from kernport.specs.pointwise.transcendental import sqrt as sqrt
from kernport.specs.pointwise.transcendental import tan as tan
from kernport.specs.pointwise.transcendental import tanh as tanh
from kernport.specs.pooling.averages import adaptive_avg_pool2d as adaptive_avg_pool2d
from kernport.specs.pooling.averages import avg_pool2d as avg_pool2d
from kernport.specs.pooling.maximum import max_pool2d as max_pool2d
from kernport.specs.random.dropout import dropout as dropout
from kernport.specs.random.fills import bernoulli as bernoulli
from kernport.specs.random.fills import exponential as exponential
from kernport.specs.random.fills import normal as normal
from kernport.specs.random.fills import random as random
from kernport.specs.random.fills import uniform as uniform
from kernport.specs.random.multinomial import multinomial as multinomial
from kernport.specs.reductions.counts import all as all
from kernport.specs.reductions.counts import any as any
from kernport.specs.reductions.counts import count_nonzero as count_nonzero
from kernport.specs.reductions.extremes import amax as amax
from kernport.specs.reductions.extremes import argmax as argmax
from kernport.specs.reductions.extremes import argmin as argmin
from kernport.specs.reductions.extremes import max as max
from kernport.specs.reductions.extremes import min as min
from kernport.specs.reductions.histogram import histc as histc
from kernport.specs.reductions.statistics import var_mean as var_mean
from kernport.specs.reductions.statistics import vector_norm as vector_norm
from kernport.specs.reductions.sums import mean as mean
from kernport.specs.reductions.sums import moe_sum as moe_sum
from kernport.specs.reductions.sums import prod as prod
from kernport.specs.reductions.sums import sum as sum
from kernport.specs.rope.normed import rms_norm_rope as rms_norm_rope
from kernport.specs.rope.rotary_embedding import rotary_embedding as rotary_embedding
from kernport.specs.rope.spec import rope as rope
from kernport.specs.scans.spec import cumprod as cumprod
from kernport.specs.scans.spec import cumsum as cumsum
from kernport.specs.softmaxes.spec import log_softmax as log_softmax
from kernport.specs.softmaxes.spec import softmax as softmax
from kernport.specs.sorting.spec import sort as sort
from kernport.specs.sorting.spec import topk as topk
from kernport.specs.upsampling.spec import upsample_bicubic2d_aa as upsample_bicubic2d_aa
from kernport.specs.upsampling.spec import upsample_nearest2d as upsample_nearest2d

__all__ = [
    "abs",
    "acos",
    "acosh",
    "adam_step",
    "adaptive_avg_pool2d",
    "add",
    "add_rms_norm",
    "addcdiv",
    "addcmul",
    "addmm",
    "all",
    "amax",
    "any",
    "arange_like",
    "argmax",
    "argmin",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "avg_pool2d",
    "batch_norm",
    "bernoulli",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bmm",
    "cat",
    "ceil",
    "clamp",
    "conj_physical",
    "conv2d",
    "copy",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cross_entropy",
    "cumprod",
    "cumsum",
    "div",
    "dropout",
    "elu",
    "elu_backward",
    "embedding",
    "eq",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "exponential",
    "fill",
    "flip",
    "floor",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "fused_adamw",
    "gated_mlp",
    "gather",
    "ge",
    "geglu",
    "gelu",
    "gelu_backward",
    "grouped_mm",
    "gt",
    "hardsigmoid",
    "hardsigmoid_backward",
    "hardswish",
    "hardswish_backward",
    "hardtanh",
    "hardtanh_backward",
    "histc",
    "hypot",
    "index",
    "index_add",
    "index_put",
    "index_select",
    "instance_norm",
    "isinf",
    "isnan",
    "jsd",
    "kl_div",
    "kron",
    "layer_norm",
    "le",
    "leaky_relu",
    "leaky_relu_backward",
    "lerp",
    "linear_cross_entropy",
    "linear_jsd",
    "linears",
    "log",
    "log10",
    "log1p",
    "log2",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lt",
    "masked_fill",
    "masked_select",
    "max",
    "max_pool2d",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mlp_activation",
    "mm",
    "moe_experts",
    "moe_sum",
    "mul",
    "multinomial",
    "mv",
    "ne",
    "neg",
    "nonzero",
    "normal",
    "pad",
    "pow",
    "prod",
    "random",
    "randperm",
    "reciprocal",
    "relu",
    "remainder",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "rotary_embedding",
    "round",
    "rsqrt",
    "scaled_dot_product_attention",
    "scaled_mm",
    "scatter",
    "scatter_add",
    "select_scatter",
    "sigmoid",
    "sigmoid_backward",
    "sign",
    "signbit",
    "silu",
    "silu_backward",
    "sin",
    "sinh",
    "softmax",
    "softplus",
    "softplus_backward",
    "sort",
    "sqrt",
    "sub",
    "sum",
    "swiglu",
    "tan",
    "tanh",
    "tanh_backward",
    "threshold",
    "threshold_backward",
    "token_logprobs",
    "topk",
    "total_norm",
    "triu",
    "trunc",
    "uniform",
    "upsample_bicubic2d_aa",
    "upsample_nearest2d",
    "var_mean",
    "varlen_attention",
    "vector_norm",
    "vstack",
    "weight_norm",
    "where",
]

def __getattr__(name: str) -> Callable[..., Any]: ...
