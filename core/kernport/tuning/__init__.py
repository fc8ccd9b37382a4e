"""How a kernel is launched: tuning tables, candidate configs, their limits, and the search among them."""

from kernport.tuning.shrinking import shrink_to_fit
from kernport.tuning.tables import load_layers, load_table

__all__ = ["load_layers", "load_table", "shrink_to_fit"]
