"""cross_entropy: the arithmetic of a row, its host side, and the portable schedule with its tiles."""
