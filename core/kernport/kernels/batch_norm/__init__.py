"""The kernels of batch_norm, instance_norm and weight_norm. One sweep serves all three, both ways."""
