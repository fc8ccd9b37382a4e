"""cross_entropy: the per-row arithmetic, the shared host code, and the portable schedule with its tiles."""
