"""Between a stage's flat tensors and the arguments of its registered op."""

from collections.abc import Sequence
from typing import Any

from kernport.records import Options, Tensors


class TensorArguments:
    """An op's leading arguments, of which the last may be a list."""

    def __init__(self, op: Any) -> None:
        kinds = [kind for argument in op._schema.arguments if "Tensor" in (kind := str(argument.type))]
        self._count, self._ends_in_list = len(kinds), kinds[-1].startswith("List")

    def split(self, arguments: Sequence[Any]) -> tuple[Tensors, Options]:
        tensors, others = tuple(arguments[: self._count]), tuple(arguments[self._count :])
        return (*tensors[:-1], *tensors[-1]) if self._ends_in_list else tensors, others

    def grouped(self, tensors: Tensors) -> Tensors:
        singles = self._count - 1
        return (*tensors[:singles], list(tensors[singles:])) if self._ends_in_list else tensors
