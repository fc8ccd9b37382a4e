"""softmax and log_softmax as persistent kernels: one program per core, with tiles that fill its NRAM."""
