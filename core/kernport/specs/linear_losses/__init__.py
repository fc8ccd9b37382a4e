"""Fused linear losses: the LM head's GEMM and the loss in one op, which never materializes all logits."""
