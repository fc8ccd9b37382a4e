"""Looks up one call's table entries, and raises `TableError` for mistakes that depend on the kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

from kernport.errors import TableError
from kernport.records import Config, Launch
from kernport.records.kernel import KERNEL_NAMES
from kernport.tuning.buckets import bucket_of, condition_fault, is_in_bucket
from kernport.tuning.candidates import completed
from kernport.tuning.spelling import meant_by
from kernport.tuning.tables import Table, entry_source, layered
from kernport.tuning.validity import COUNTS, Validity


class TableLookup:
    """`tables` maps each source's name to its table, highest priority first.

    `is_read` says whether the kernel or a pruner reads one of a config's keys.
    """

    def __init__(
        self,
        launch: Launch,
        validity: Validity,
        tables: Mapping[str, Table],
        is_read: Callable[[Config, str], bool],
    ) -> None:
        self._launch, self._validity, self._tables, self._is_read = launch, validity, tables, is_read
        self._known = {*validity.keys, *launch.profile.launch_options}
        self.notes: list[str] = []
        """Settings that may have been meant for this call but have no effect."""
        name = launch.kernel.name
        own = (
            {name: _with_source(origin, name, table[name])}
            for origin, table in tables.items()
            if name in table
        )
        self._entries = layered(own, name)

    def configs(self) -> tuple[list[Config], list[Config]]:
        """The entries whose `when` matches this call, and those without a `when`."""
        self._check_kernel_names()
        conditional = [entry for entry in self._entries if entry.when]
        pinned = list(self._in_bucket(conditional)) if conditional else []
        general = [entry for entry in self._entries if not entry.when]
        return list(self._without_ambiguous_zeros(pinned)), list(self._without_ambiguous_zeros(general))

    def check_every_entry(self) -> None:
        """Including the entries for other buckets."""
        for entry in self._entries:
            self._checked(entry)

    def _without_ambiguous_zeros(self, entries: Sequence[Config]) -> Iterator[Config]:
        """For a key with no default or declaration, 0 could mean an empty tile as well as "off"."""
        for config in map(self._checked, entries):
            undeclared = {name: v for name, v in config.meta.items() if name not in self._validity.keys}
            if zeros := [name for name, value in undeclared.items() if value == 0 and value is not False]:
                self.notes.append(f"{config.source}: the kernel's config_keys do not allow {zeros[0]} a 0")
            else:
                yield config

    def _in_bucket(self, entries: Sequence[Config]) -> Iterator[Config]:
        bucket = bucket_of(self._launch)
        by_first_tensor = bucket | {key: bucket[key].partition("/")[0] for key in ("dtype", "layout")}
        for entry in entries:
            if not isinstance(entry.when, Mapping):
                raise TableError(f"{entry.source}: when must be a mapping, not {entry.when!r:.60}")
            for key, value in entry.when.items():
                if key not in bucket:
                    raise TableError(f"{entry.source}: when names {key}; choose from {', '.join(bucket)}")
                if fault := condition_fault(key, value):
                    raise TableError(f"{entry.source}: {fault}")
            if is_in_bucket(bucket, entry.when):
                yield entry
            elif is_in_bucket(by_first_tensor, entry.when):
                tensors = f"dtype: {bucket['dtype']}, layout: {bucket['layout']}"
                self.notes.append(f"{entry.source}: its `when` must hold for all of the tensors ({tensors})")

    def _checked(self, entry: Config) -> Config:
        config = completed(self._launch, entry, self._validity.defaults[0])
        if fault := next(filter(None, self._faults(entry, config)), None):
            raise TableError(f"{entry.source}: {fault}")
        return config

    def _faults(self, entry: Config, config: Config) -> Iterator[str | None]:
        """Values are checked first: finding which keys are read means planning, which needs valid values."""
        yield self._validity.fault(config)
        yield from (self._option_fault(entry, name) for name in entry.options)
        yield from (self._key_fault(entry, config, name) for name in entry.meta if name not in self._known)

    def _key_fault(self, entry: Config, config: Config, name: str) -> str | None:
        """An entry from FlagGems' table may keep keys of its own, beside those that were renamed."""
        if name in COUNTS:
            return f"{name} belongs beside META, not in it"
        if isinstance(name, str) and self._is_read(config, name):
            self._known.add(name)
            return None
        spelt = {known.lower(): known for known in self._known}
        nearest = get_close_matches(str(name).lower(), spelt, n=1, cutoff=0.8)
        if not (nearest or meant_by(str(name), self._known)) and self._known & entry.meta.keys():
            self.notes.append(f"{entry.source}: the kernel has no config key {name!r}")
            return None
        hint = f"did you mean {spelt[nearest[0]]!r}? " if nearest else ""
        return f"the kernel has no config key {name!r}; {hint}it has {', '.join(self._validity.keys)}"

    def _option_fault(self, entry: Config, name: str) -> str | None:
        """A table may serve several devices, so an option that this one lacks is no mistake by itself."""
        profile = self._launch.profile
        if name in profile.launch_options:
            return None
        if name in COUNTS:
            return f"{name} is a field of Config, and none of its options"
        if name in self._validity.keys:
            return f"{name} belongs in META"
        if name in bucket_of(self._launch):
            return f"{name} belongs in when"
        if meant := meant_by(str(name), [*profile.launch_options, *COUNTS, *self._validity.keys]):
            return f"there is no launch option {name!r}; did you mean {meant!r}?"
        self.notes.append(f"{entry.source}: {profile.name} has no launch option {name}")
        return None

    def _check_kernel_names(self) -> None:
        """FlagGems' tables have names like ours, such as `rms_norm_loop`, but with other config keys."""
        kernel = self._launch.kernel
        for origin, table in self._tables.items():
            for name in () if kernel.name in table else sorted(map(str, table.keys() - KERNEL_NAMES)):
                entries = _with_source(origin, name, table.get(name, ()))
                is_near = meant_by(name, [kernel.name])
                if entries and is_near and all(entry.meta.keys() <= self._known for entry in entries):
                    raise TableError(
                        f"{entries[0].source}: there is no such kernel; did you mean {kernel.name!r}?"
                    )
                if entries and (is_near or f"{name}_".startswith(f"{kernel.op}_")):
                    self.notes.append(f"{entries[0].source}: no installed kernel has this name")


def _with_source(origin: str, kernel: str, configs: Sequence[Config]) -> list[Config]:
    """Attributes configs that come from no file to their plugin."""
    return [
        config if config.source else replace(config, source=entry_source(origin, kernel, number))
        for number, config in enumerate(configs, 1)
    ]
