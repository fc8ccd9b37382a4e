"""`patch(trainer)`, for transformers' `Trainer` and for TRL's. Nothing here imports either before it must."""
