"""Tuning tables: candidate configs by kernel name."""

import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kernport.errors import TableError
from kernport.records import Config
from kernport.tuning.table_entries import KEYWORDS, Entry, EntryError, entry_for, parse_entry

MAX_CONFIGS = 100_000
_MAX_SETTINGS = 5_000_000

Table = Mapping[str, Sequence[Config]]


def load_table(path: str | os.PathLike[str]) -> dict[str, list[Config]]:
    """Read a table in FlagGems' `tune_configs.yaml` format. A wrong one raises `TableError`."""
    path = Path(path)
    table: dict[str, list[Config]] = {}
    for kernel, entries in _read_entries(path).items():
        table[kernel] = []
        for number, entry in enumerate(entries, 1):
            with _located(path, kernel, number):
                table[kernel] += entry.configs(entry_source(path, kernel, number))
    return table


def load_layers(folder: str | os.PathLike[str], *names: str) -> dict[str, list[Config]]:
    """Layer those of the tables `<folder>/<name>.yaml` that exist, the most specific first."""
    paths = [Path(folder, f"{name}.yaml") for name in names]
    _check_file_names(Path(folder), [path for path in paths if not path.exists()])
    if not any(path.exists() for path in paths):
        raise TableError(f"{folder} has none of {', '.join(path.name for path in paths)}")
    tables = [load_table(path) for path in paths if path.exists()]
    return {kernel: layered(tables, kernel) for table in tables for kernel in table}


def layered(tables: Iterable[Table], kernel: str) -> list[Config]:
    """The first table that names the kernel wins, unless all its entries have a `when`."""
    configs: list[Config] = []
    for table in tables:
        if kernel in table:
            configs += table[kernel]
            if not (table[kernel] and all(config.when for config in table[kernel])):
                break
    return configs


def entry_source(table: Path | str, kernel: str, number: int) -> str:
    return f"{table}: kernel {kernel!r}, entry {number}"


def save_table(table: Table, path: Path, comment: str) -> None:
    """Write a new file that `load_table` reads back as `table`."""
    from kernport.tuning.table_file import write_table_file

    document = {kernel: list(map(entry_for, configs)) for kernel, configs in table.items()}
    write_table_file(path, document, comment)


def _check_file_names(folder: Path, absent: Sequence[Path]) -> None:
    """A layer is optional, so one saved as `SM90.yml` would be silently ignored."""
    meant = {re.sub(r"[\W_]", "", path.stem.lower()): path.name for path in absent}
    for path in folder.glob("*"):
        stem = re.fullmatch(r"(.*)\.ya?ml(\.txt)?", path.name.lower())
        if stem and (name := meant.get(re.sub(r"[\W_]", "", stem[1]))):
            raise TableError(f"{path}: no layer has this name; did you mean {name}?")


def _read_entries(path: Path) -> dict[str, list[Entry]]:
    """Counts the configs without making any, so that a runaway table is refused at once."""
    from kernport.tuning.table_file import read_table_file  # imports PyYAML

    document, anchored = read_table_file(path)
    if not isinstance(document, dict | None):
        raise TableError(
            f"{path}: a table maps kernel names to lists of entries, but this is {reprlib.repr(document)}"
        )
    found: dict[str, list[Entry]] = {}
    count = settings = 0
    for kernel, entries in (document or {}).items():
        if kernel in anchored and not _holds_entries(entries, is_referred_to=anchored[kernel]):
            continue  # it only defines an anchor
        if not isinstance(kernel, str):
            raise TableError(f"{path}: the kernel name {kernel!r} is not a string; put it in quotes")
        if not isinstance(entries, list | None):
            raise TableError(
                f"{path}: kernel {kernel!r}: its entries must be a list, not {reprlib.repr(entries)}"
            )
        found[kernel] = []
        for number, entry in enumerate(entries or (), 1):
            with _located(path, kernel, number):
                found[kernel].append(parsed := parse_entry(entry))
                count += parsed.count()
                if count > MAX_CONFIGS:
                    raise EntryError(f"the table would expand past the limit of {MAX_CONFIGS:,} configs")
                settings += parsed.count_settings()
                if settings > _MAX_SETTINGS:
                    raise EntryError(f"the table would expand past the limit of {_MAX_SETTINGS:,} values")
    return found


def _holds_entries(value: Any, *, is_referred_to: bool) -> bool:
    """An unused anchor counts as entries even if a dash or keyword is missing, so that it is reported."""
    if isinstance(value, dict):
        return "META" in value and not is_referred_to
    return isinstance(value, list) and any(
        isinstance(item, dict) and (item.keys() & {*KEYWORDS, "meta"} or not is_referred_to) for item in value
    )


@contextmanager
def _located(path: Path, kernel: str, number: int) -> Iterator[None]:
    try:
        yield
    except EntryError as error:
        raise TableError(f"{entry_source(path, kernel, number)}: {error}") from None
