"""`patch` and `unpatch`. Classes are known by name, so nothing here imports transformers."""

from kernport.integrations.transformers.patching import patch, unpatch
from kernport.integrations.transformers.report import PatchEntry, PatchReport

__all__ = ["PatchEntry", "PatchReport", "patch", "unpatch"]
