"""FlashAttention: tiled, so that the matrix of scores never reaches memory."""
