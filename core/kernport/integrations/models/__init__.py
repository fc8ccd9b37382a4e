"""`patch` and `unpatch`. Parts are known by what they compute, so nothing here imports transformers."""

from kernport.integrations.models.patching import patch, unpatch
from kernport.integrations.models.report import PatchEntry, PatchReport
from kernport.integrations.models.rules import add_patch_rule

__all__ = ["PatchEntry", "PatchReport", "add_patch_rule", "patch", "unpatch"]
