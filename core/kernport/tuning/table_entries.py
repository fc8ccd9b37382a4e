"""One entry of a table in FlagGems' `tune_configs.yaml` format, and the configs that it stands for."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any

from kernport.records import Config

KEYWORDS = ("META", "gen", "param_map", "num_warps", "num_stages", "when")


class EntryError(ValueError):
    """What is wrong with an entry. The reader adds where it is."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """Each field has a list of values, and the configs are all their combinations."""

    metas: list[Mapping[str, Any]]
    """Whole META mappings."""
    meta_axes: Mapping[str, list[Any]]
    launch_axes: Mapping[str, list[Any]]
    when: Mapping[str, Any]

    def count(self) -> int:
        return math.prod(map(len, self._axes()))

    def configs(self) -> Iterator[Config]:
        # FlagGems emits the product last first, and the order says which config is preferred.
        for meta, *values in itertools.product(*(axis[::-1] for axis in self._axes())):
            split = len(self.meta_axes)
            meta = _scalars("META", {**meta, **dict(zip(self.meta_axes, values[:split], strict=True))})
            options = _scalars("the entry", dict(zip(self.launch_axes, values[split:], strict=True)))
            yield Config(
                meta=meta,
                num_warps=_pop_count(options, "num_warps", least=1),
                num_stages=_pop_count(options, "num_stages", least=0),
                options={key: value for key, value in options.items() if value is not None},
                when=self.when,
            )

    def _axes(self) -> list[list[Any]]:
        return [self.metas, *self.meta_axes.values(), *self.launch_axes.values()]


def parse_entry(entry: Any) -> Entry:
    _check_mapping("an entry", entry)
    when = _scalars("when", entry.get("when") or {})
    if "gen" in entry:  # whatever its value, as in FlagGems
        return _generated(entry, when)
    if "param_map" in entry:
        raise EntryError("it has a param_map but no `gen: true`")
    meta, launch = _split_meta("the entry", {key: value for key, value in entry.items() if key != "when"})
    _check_mapping("META", meta)
    axes = {key: [value] for key, value in launch.items()}
    return Entry(metas=[meta], meta_axes={}, launch_axes=axes, when=when)


def entry_for(config: Config) -> dict[str, Any]:
    """The plain entry that reads back as `config`."""
    when = {"when": dict(config.when)} if config.when else {}
    return {**when, "META": dict(config.meta), **config.launch_options}


def _generated(entry: Mapping[str, Any], when: Mapping[str, Any]) -> Entry:
    def axis(key: str, value: Any) -> list[Any]:
        if isinstance(value, str):
            if value not in entry:
                _check_not_quoted(key, value)
                raise EntryError(f"{key} refers to the list {value!r}, which the entry lacks")
            if not isinstance(entry[value], list):
                raise EntryError(f"{key} refers to {value!r}, which must be a list, not {entry[value]!r:.40}")
            value = entry[value]
        if value == []:
            raise EntryError(f"the list for {key} is empty, so the entry would give no config")
        return value if isinstance(value, list) else [value]

    if "param_map" not in entry:
        raise EntryError("it has `gen` but no param_map")
    _check_mapping("param_map", entry["param_map"])
    meta, launch = _split_meta("param_map", entry["param_map"])
    metas, fields = ([{}], meta) if isinstance(meta, dict) else (axis("META", meta), {})
    for whole in metas:
        _check_mapping("META", whole)
    return Entry(
        metas=metas,
        meta_axes={key: axis(key, value) for key, value in fields.items()},
        launch_axes={key: axis(key, value) for key, value in launch.items()},
        when=when,
    )


def _split_meta(what: str, fields: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """META, and the launch options: every other key is one, so a misspelt keyword must be caught here."""
    for key in fields:
        if keyword := _misspelt_keyword(str(key)):
            raise EntryError(f"{what} has the key {key!r}; did you mean {keyword!r}?")
    if "META" not in fields:
        raise EntryError(f"{what} has no META; write `META: {{}}` for none")
    if fields["META"] is None:
        raise EntryError("META is blank; indent its keys under it, or write `META: {}` for none")
    return fields["META"], {key: value for key, value in fields.items() if key != "META"}


@cache
def _misspelt_keyword(key: str) -> str | None:
    by_lower = {keyword.lower(): keyword for keyword in KEYWORDS}
    nearest = get_close_matches(key.lower(), by_lower, n=1, cutoff=0.8)
    return by_lower[nearest[0]] if nearest and key not in KEYWORDS else None


def _check_mapping(what: str, value: Any) -> None:
    if not isinstance(value, dict):
        raise EntryError(f"{what} must be a mapping, not {value!r:.60}")


def _scalars(what: str, fields: Any) -> dict[str, Any]:
    _check_mapping(what, fields)
    for key, value in fields.items():
        if not isinstance(key, str):
            raise EntryError(f"{what} has the key {key!r}, which is no name; put it in quotes")
        if not isinstance(value, int | float | str | None):
            raise EntryError(f"{key} must be one number, boolean or string, not {value!r:.60}")
        _check_not_quoted(key, value)
    return dict(fields)


def _check_not_quoted(key: str, value: Any) -> None:
    if isinstance(value, str) and value.strip().isdecimal():
        raise EntryError(f"{key} is the text {value!r}; write the number without quotes")


def _pop_count(options: dict[str, Any], key: str, least: int) -> int | None:
    count: int | None = options.pop(key, None)
    if count is not None and (type(count) is not int or count < least):
        raise EntryError(f"{key} must be an integer of {least} or more, not {count!r}")
    return count
