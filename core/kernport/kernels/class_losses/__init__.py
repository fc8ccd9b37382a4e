"""cross_entropy: the arithmetic of a row, and the schedule around it."""
