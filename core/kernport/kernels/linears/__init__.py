"""Linear layers with shared inputs, LoRA adapters and wider weights, and the gated MLP made of them."""
