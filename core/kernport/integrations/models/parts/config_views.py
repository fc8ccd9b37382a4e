"""transformers reads the name of an implementation from a config, which other models may share."""

from typing import Any


class ConfigView:
    """Stands for the config in one module. A subclass names our implementation; the rest is the config's."""

    _config: Any

    def __init__(self, config: Any, *others: Any) -> None:
        vars(self).update(_config=config, _arguments=(config, *others))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._config, name)

    def __reduce__(self) -> Any:
        return type(self), self._arguments


def remove_view(module: Any, kind: type[ConfigView]) -> None:
    if isinstance(view := vars(module).get("config"), kind):
        module.config = view._config
