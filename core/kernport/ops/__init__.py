"""The ops, with PyTorch's names, signatures and results. Plugins' ops appear here too.

Those below are defined at once. All others are found on first use, since defining them takes longer than the
rest of `import kernport`.
"""

from kernport.errors import UnknownNameError as _UnknownNameError
from kernport.ops import catalog as _catalog
from kernport.ops.class_losses.spec import cross_entropy
from kernport.ops.divergences.jensen_shannon import jsd
from kernport.ops.divergences.kullback_leibler import kl_div
from kernport.ops.gated import geglu, swiglu
from kernport.ops.linear_losses.class_losses import linear_cross_entropy
from kernport.ops.linear_losses.divergences import linear_jsd
from kernport.ops.norms import add_rms_norm, layer_norm, rms_norm
from kernport.ops.rotary import rope
from kernport.ops.softmaxes import log_softmax, softmax


def __getattr__(name: str) -> object:
    if name == "__all__":
        return sorted(_catalog.core_operators())
    # Tools probe for private names, and imports for submodules. Neither should load the plugins.
    if name.startswith("_") or name in _catalog.module_names():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        function = _catalog.find_operator(name).function
    except _UnknownNameError as error:
        raise AttributeError(str(error)) from None
    globals()[name] = function
    return function


def __dir__() -> list[str]:
    return sorted(_catalog.operators())
