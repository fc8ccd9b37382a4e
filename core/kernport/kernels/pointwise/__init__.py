"""The pointwise engine, which generates a kernel around a formula, and the core's formulas."""
