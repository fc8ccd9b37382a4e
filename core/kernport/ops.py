"""The ops, with PyTorch's names, signatures and results. Plugins' ops appear here too.

Those below are defined at once. All others are found on first use, since defining them takes longer than the
rest of `import kernport`.
"""

from kernport.errors import UnknownNameError as _UnknownNameError
from kernport.specs import catalog as _catalog
from kernport.specs.attention.varlen import varlen_attention
from kernport.specs.cross_entropy.spec import cross_entropy
from kernport.specs.divergences.jensen_shannon import jsd
from kernport.specs.divergences.kullback_leibler import kl_div
from kernport.specs.experts.moe import moe_experts
from kernport.specs.gated.mlp_activation import mlp_activation
from kernport.specs.gated.spec import geglu, swiglu
from kernport.specs.linear_losses.cross_entropy import linear_cross_entropy
from kernport.specs.linear_losses.jensen_shannon import linear_jsd
from kernport.specs.linear_losses.token_logprobs import token_logprobs
from kernport.specs.linears.gated_mlp import gated_mlp
from kernport.specs.linears.linears import linears
from kernport.specs.norms.spec import add_rms_norm, layer_norm, rms_norm
from kernport.specs.rope.normed import rms_norm_rope
from kernport.specs.rope.rotary_embedding import rotary_embedding
from kernport.specs.rope.spec import rope
from kernport.specs.softmaxes.spec import log_softmax, softmax


def __getattr__(name: str) -> object:
    if name == "__all__":
        return sorted(_catalog.core_operators())
    if name.startswith("_"):  # tools probe for these, which should not load the plugins
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        function = _catalog.find_operator(name).function
    except _UnknownNameError as error:
        raise AttributeError(str(error)) from None
    globals()[name] = function
    return function


def __dir__() -> list[str]:
    return sorted(_catalog.operators())
