"""What a rewritten forward calls."""

from kernport.integrations.models.parts.projections import projected, shared
from kernport.integrations.models.parts.qk_norms import deferred
from kernport.integrations.models.parts.residuals import residual_norm

__all__ = ["deferred", "projected", "residual_norm", "shared"]
