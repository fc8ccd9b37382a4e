"""softmax and log_softmax, one program a core, with tiles that fill its NRAM."""
