"""Linear layers that are fused with their neighbours: projections of one input, and the gated MLP."""
