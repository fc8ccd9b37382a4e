"""conv2d's kernels: implicit products, and windows for depthwise filters."""
