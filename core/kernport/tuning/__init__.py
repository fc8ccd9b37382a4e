"""How a kernel is launched: tuning tables, candidate configs, their limits, and the search among them."""

from kernport.tuning.pruning import keep_or_shrink, legal_warps
from kernport.tuning.scratchpad import fill_scratchpad
from kernport.tuning.tables import load_layers, load_table

__all__ = ["fill_scratchpad", "keep_or_shrink", "legal_warps", "load_layers", "load_table"]
