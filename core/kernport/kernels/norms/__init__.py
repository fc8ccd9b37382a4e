"""layer_norm, rms_norm and add_rms_norm: one module a schedule, each serving all three in both directions."""
