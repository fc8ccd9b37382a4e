"""Matrix products. Every call is seen as `a` [batches, rows, depth] times `b` [batches, depth, columns]."""
