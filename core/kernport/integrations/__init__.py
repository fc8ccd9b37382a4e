"""Integrations with ATen, transformers and torch.distributed."""

from kernport.dispatch.operator import subclass_handlers
from kernport.integrations.distributed import call_on_shards

subclass_handlers.append(call_on_shards)
