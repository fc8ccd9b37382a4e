"""The model families, as data. The defaults are Llama's."""

from dataclasses import dataclass
from typing import Any, Literal

Part = Literal["norms", "mlp", "rope", "loss"]

_LLAMA_CLASSES: dict[str, Part] = {
    "RMSNorm": "norms",
    "MLP": "mlp",
    "Attention": "rope",
    "ForCausalLM": "loss",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    package: str
    """Under `transformers.models`."""
    prefix: str
    classes: tuple[tuple[str, Part], ...] = tuple(_LLAMA_CLASSES.items())
    """Each class's name after the prefix, and the part that it holds."""

    eps: str = "variance_epsilon"
    """The norm's attribute for epsilon."""
    weight_offset: float = 0.0
    norm_promotes: bool = True
    """Whether a weight wider than the input widens the result."""

    activation: str = "act_fn"
    """The MLP's attribute for its activation."""
    gate_up: str | None = None
    """The MLP's attribute for a fused gate and up projection."""
    is_gated: bool = True
    """If not, the MLP is GPT-2's."""

    output: str = "CausalLMOutputWithPast"
    softcap: str | None = None
    """The config's attribute that caps the logits."""

    @property
    def module(self) -> str:
        return f"transformers.models.{self.package}.modeling_{self.package}"

    def part_of(self, cls: type) -> Part | None:
        """The part that this exact class implements, if it is one of the family's."""
        parts = {self.prefix + end: part for end, part in self.classes}
        return parts.get(cls.__name__) if cls.__module__ == self.module else None

    def base_of(self, cls: type) -> Any:
        """The family's class that it is or derives from."""
        return next(base for base in reversed(cls.__mro__) if self.part_of(base))


def _gemma(name: str, package: str, prefix: str) -> Family:
    return Family(
        name=name, package=package, prefix=prefix,
        eps="eps", weight_offset=1.0, norm_promotes=False, softcap="final_logit_softcapping",
    )  # fmt: skip


FAMILIES = (
    Family(name="Llama", package="llama", prefix="Llama"),
    Family(name="Mistral", package="mistral", prefix="Mistral"),
    Family(name="Qwen2", package="qwen2", prefix="Qwen2"),
    Family(name="Qwen3", package="qwen3", prefix="Qwen3"),
    _gemma("Gemma 2", "gemma2", "Gemma2"),
    _gemma("Gemma 3", "gemma3", "Gemma3"),
    Family(name="Phi-3", package="phi3", prefix="Phi3", activation="activation_fn", gate_up="gate_up_proj"),
    Family(
        name="GPT-2",
        package="gpt2",
        prefix="GPT2",
        classes=(("MLP", "mlp"), ("LMHeadModel", "loss")),
        activation="act",
        is_gated=False,
        output="CausalLMOutputWithCrossAttentions",
    ),
)


def family_of(cls: type) -> Family | None:
    """Looks it up by the module that defines the class or one of its bases."""
    modules = [base.__module__ for base in cls.__mro__]
    return next((family for family in FAMILIES if family.module in modules), None)
