"""One reduction engine, and a small combiner for each op."""
