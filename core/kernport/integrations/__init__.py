"""The ways in from other code: ATen, transformers and torch.distributed."""

from kernport.integrations.distributed import call_on_shards
from kernport.runtime.dispatch import subclass_handlers

subclass_handlers.append(call_on_shards)
