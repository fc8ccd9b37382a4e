"""layer_norm, rms_norm and add_rms_norm. Each schedule serves all three, forward and backward."""
