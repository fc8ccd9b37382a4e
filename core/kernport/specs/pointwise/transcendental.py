"""Roots, exponentials, logarithms, and the trigonometric, hyperbolic and error functions."""

from functools import partial

from kernport.records import FLOAT_DTYPES
from kernport.specs.pointwise.declaring import binary, unary

_built_in = partial(unary, formula="pointwise.transcendental", promotion="float", upcasts=True)
_elementary = partial(_built_in, formula="elementary")

sqrt = _built_in("sqrt")
rsqrt = _elementary("rsqrt")
hypot = binary("hypot", "elementary", dtypes=FLOAT_DTYPES, takes_numbers=False)
exp = _elementary("exp")
exp2 = _elementary("exp2")
expm1 = _elementary("expm1")
log = _built_in("log")
log2 = _built_in("log2")
log10 = _elementary("log10")
log1p = _elementary("log1p")
sin = _elementary("sin")
cos = _elementary("cos")
tan = _elementary("tan")
asin = _elementary("asin")
acos = _elementary("acos")
atan = _elementary("atan")
atan2 = binary("atan2", "elementary", promotion="float", takes_numbers=False)
sinh = _elementary("sinh")
cosh = _elementary("cosh")
tanh = _elementary("tanh")
asinh = _elementary("asinh")
acosh = _elementary("acosh")
atanh = _elementary("atanh")
erf = _elementary("erf")
erfc = _elementary("erfc")
erfinv = _elementary("erfinv")
