"""An optimizer's step and its gradient norm, over lists of tensors."""
