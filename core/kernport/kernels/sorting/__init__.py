"""sort and topk: a bitonic network within a tile, and merge-path merges across tiles."""
