"""One entry of a table in FlagGems' `tune_configs.yaml` format, and the configs that it expands to."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from reprlib import repr as _shown
from typing import Any

from kernport.records import Config
from kernport.tuning.buckets import condition_fault
from kernport.tuning.validity import COUNTS

KEYWORDS = ("META", "gen", "param_map", "num_warps", "num_stages", "when")

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?\.?\d[\d\s.,;_']*([eE][-+]?\d+)?|0[xX][\da-fA-F]+")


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

    def count_settings(self) -> int:
        """The total number of values in all its configs."""
        each = len(self.meta_axes) + len(self.launch_axes)
        return self.count() * each + self.count() // len(self.metas) * sum(map(len, self.metas))

    def configs(self, source: str = "") -> Iterator[Config]:
        self._check()
        split = len(self.meta_axes)
        # FlagGems emits the Cartesian product in reverse, and the order says which config is preferred.
        for meta, *values in itertools.product(*(axis[::-1] for axis in self._axes())):
            options = dict(zip(self.launch_axes, values[split:], strict=True))
            yield Config(
                meta={**meta, **dict(zip(self.meta_axes, values[:split], strict=True))},
                num_warps=options.pop("num_warps", None),
                num_stages=options.pop("num_stages", None),
                options={key: value for key, value in options.items() if value is not None},
                when=self.when,
                source=source,
            )

    def _check(self) -> None:
        """Runs only after the size limits are checked, because many keys may name one long list."""
        for meta in self.metas:
            for key, value in meta.items():
                _check_meta(key, value)
        for axes, check in (self.meta_axes, _check_meta), (self.launch_axes, _check_option):
            for key, values in axes.items():
                for value in values:
                    check(key, value)
        for key, value in self.when.items():
            _check_scalar("when", key, value)
            _refuse(_misspelling("when", key, ("dtype", "layout")) or condition_fault(key, value))

    def _axes(self) -> list[list[Any]]:
        return [self.metas, *self.meta_axes.values(), *self.launch_axes.values()]


def parse_entry(entry: Any) -> Entry:
    _check_mapping("an entry", entry)
    when = {} if entry.get("when") is None else entry["when"]
    _check_mapping("when", when)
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
    named = {"gen", "param_map", "when"}

    def axis(key: str, value: Any) -> list[Any]:
        if isinstance(value, str):
            named.add(value)
            if value not in entry:
                _check_not_quoted(key, value)
                raise EntryError(f"{key} refers to the list {value!r}, which the entry lacks")
            if not isinstance(entry[value], list):
                raise EntryError(
                    f"{key} refers to {value!r}, which must be a list, not {_shown(entry[value])}"
                )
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
    meta_axes, launch_axes = ({key: axis(key, v) for key, v in part.items()} for part in (fields, launch))
    for key in (str(key) for key in entry if key not in named):
        _refuse(_misspelling("the entry", key, KEYWORDS))
        # An unused list is harmless. Anything else was meant to set something.
        if key in KEYWORDS or key.isupper() or not isinstance(entry.get(key), list):
            raise EntryError(f"{key} has no effect beside param_map; move it in, or name it there")
    return Entry(metas=metas, meta_axes=meta_axes, launch_axes=launch_axes, when=when)


def _split_meta(what: str, fields: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """META, and the launch options: every other key is one, so a misspelt keyword must be caught here."""
    for key in fields:
        _refuse(_misspelling(what, str(key), KEYWORDS))
    if "META" not in fields:
        raise EntryError(f"{what} has no META; write `META: {{}}` for none")
    if fields["META"] is None:
        raise EntryError("META is blank; indent its keys under it, or write `META: {}` for none")
    return fields["META"], {key: value for key, value in fields.items() if key != "META"}


@lru_cache(maxsize=4096)
def _misspelling(what: str, key: str, keywords: tuple[str, ...]) -> str | None:
    by_lower = {keyword.lower(): keyword for keyword in keywords}
    nearest = get_close_matches(key.lower(), by_lower, n=1, cutoff=0.8)
    if nearest and key not in keywords:
        return f"{what} has the key {key!r}; did you mean {by_lower[nearest[0]]!r}?"
    return None


def _refuse(fault: str | None) -> None:
    if fault:
        raise EntryError(fault)


def _check_mapping(what: str, value: Any) -> None:
    if not isinstance(value, dict):
        raise EntryError(f"{what} must be a mapping, not {_shown(value)}")


def _check_meta(key: Any, value: Any) -> None:
    _check_scalar("META", key, value)
    if key in KEYWORDS:
        raise EntryError(f"{key} belongs beside META, not in it")
    if isinstance(value, str) and value.strip().lower() in ("yes", "no", "on", "off"):
        raise EntryError(f"{key} is the text {value!r}; write true or false without quotes")


def _check_option(key: Any, value: Any) -> None:
    _check_scalar("the entry", key, value)
    if key in COUNTS:
        least = COUNTS[key].least
        if value is not None and (type(value) is not int or value < least):
            raise EntryError(f"{key} must be an integer of {least} or more, not {_shown(value)}")
    elif f"num_{key}" in COUNTS:
        raise EntryError(f"the entry has the key {key!r}; did you mean 'num_{key}'?")
    elif key.isupper():
        raise EntryError(f"{key} is not a launch option; put it in META")
    elif key in KEYWORDS:
        raise EntryError(f"{key} belongs beside param_map, not in it")


def _check_scalar(what: str, key: Any, value: Any) -> None:
    if not isinstance(key, str):
        raise EntryError(f"{what} has the key {key!r}, which is not a name; put it in quotes")
    if not key.isidentifier():
        raise EntryError(
            f"{what} has the key {key!r}, which is not a name; write `KEY: value`, with the space"
        )
    if not isinstance(value, int | float | str | None):
        raise EntryError(f"{key} must be one number, boolean or string, not {_shown(value)}")
    _check_not_quoted(key, value)


def _check_not_quoted(key: str, value: Any) -> None:
    if not isinstance(value, str):
        return
    if value.strip().lower() in ("true", "false"):
        raise EntryError(f"{key} is the text {value!r}; write true or false without quotes")
    if _NUMBER.fullmatch(value.strip()):
        raise EntryError(f"{key} is the text {value!r}; write the number without quotes, in plain digits")
