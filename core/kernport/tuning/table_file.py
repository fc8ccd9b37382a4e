"""A tuning table's YAML, as plain data. What `yaml.safe_load` would lose or choke on is refused first."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kernport.errors import TableError

MAX_BYTES = 5_000_000
_MAX_VALUES = 5_000_000
_MAX_DEPTH = 32
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_table_file(path: Path) -> tuple[Any, set[str]]:
    """The document, and those of its top-level keys whose values carry an anchor."""
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise TableError(f"{path}: the file is over the limit of {MAX_BYTES // 10**6} MB")
    survey = _Survey()
    try:
        for event in yaml.parse(text, _Loader):
            survey.take(event)
        return yaml.load(text, _Loader), survey.anchored_keys
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        cause = ", ".join(filter(None, (error.context, error.problem)))
        # As a repr, so that a tab or a no-break space shows.
        near = b"\n".join(text.splitlines()[max(0, number - 1) : number + 1]).decode(errors="replace")
        raise TableError(f"{path}, line {number + 1}: {survey.place()}{cause}, in {near!r:.120}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise TableError(f"{path}: {' '.join(str(error).split())}") from error


def write_table_file(path: Path, document: dict[str, Any], comment: str) -> None:
    body = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=110)
    with path.open("x", encoding="utf-8") as file:
        file.write(f"# {comment}\n{body}")


@dataclass
class _Collection:
    anchor: str | None
    is_mapping: bool
    values_before: int
    children: int = 0
    keys: dict[str, None] = field(default_factory=dict)


class _Survey:
    """Follows the parser's events, for repeated keys and for the size that aliases would expand to."""

    def __init__(self) -> None:
        self.anchored_keys: set[str] = set()
        self._open: list[_Collection] = []
        self._anchor_sizes: dict[str | None, int] = {}
        self._values = 0

    def place(self) -> str:
        """The kernel whose entries are being read, as the start of a message."""
        return f"kernel {self._kernel()!r}: " if len(self._open) > 1 and self._open[0].keys else ""

    def take(self, event: Any) -> None:
        if isinstance(event, yaml.CollectionEndEvent):
            closed = self._open.pop()
            self._anchor_sizes[closed.anchor] = self._values - closed.values_before
        elif isinstance(event, yaml.NodeEvent):
            self._take_node(event)

    def _take_node(self, event: Any) -> None:
        is_alias = isinstance(event, yaml.AliasEvent)
        if self._open:
            self._take_child(self._open[-1], event, is_alias)
        if isinstance(event, yaml.CollectionStartEvent):
            self._open.append(
                _Collection(event.anchor, isinstance(event, yaml.MappingStartEvent), self._values)
            )
        self._values += self._anchor_sizes.get(event.anchor, 1) if is_alias else 1
        if self._values > _MAX_VALUES:
            raise _refusal(event, f"its aliases expand to more than {_MAX_VALUES:,} values")
        if len(self._open) > _MAX_DEPTH:
            raise _refusal(event, f"it is nested more than {_MAX_DEPTH} deep")

    def _take_child(self, parent: _Collection, event: Any, is_alias: bool) -> None:
        parent.children += 1
        if parent.is_mapping and parent.children % 2:
            if isinstance(event, yaml.ScalarEvent) and event.value != "<<":
                if event.value in parent.keys:
                    raise _refusal(event, f"{event.value!r} is given twice, and the first would be lost")
                parent.keys[event.value] = None
        elif parent is self._open[0] and parent.keys and event.anchor and not is_alias:
            self.anchored_keys.add(self._kernel())

    def _kernel(self) -> str:
        return next(reversed(self._open[0].keys))


def _refusal(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
