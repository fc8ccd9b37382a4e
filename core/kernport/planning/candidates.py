"""One kernel's configs for one call: from the tables or its defaults, through the pruners, and checked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from kernport.backends.ownership import Ownership
from kernport.backends.plugin import HookError, Plugin
from kernport.backends.scope import current_scope
from kernport.errors import TableError
from kernport.launch.binding import list_bindings
from kernport.records import Config, Launch
from kernport.tuning.candidates import neighbours
from kernport.tuning.table_lookup import TableLookup
from kernport.tuning.tables import Table
from kernport.tuning.validity import Validity

DEFAULT_WARPS = 4

_trials: dict[int | None, Table] = {}


@contextmanager
def on_trial(table: Table) -> Iterator[None]:
    """Puts a table before all others. It holds within the current observation, which has plans of its own."""
    observer = current_scope().observer
    assert observer, "outside an observation, the table's plans would outlive it"
    _trials[observer] = table
    try:
        yield
    finally:
        del _trials[observer]


class Candidates:
    def __init__(self, launch: Launch, ownership: Ownership) -> None:
        plugins, owner = ownership.plugins, ownership.owner
        tables = {"the table on trial": _trials.get(ownership.observer, {})}
        for plugin in plugins:
            tables[f"the table of the plugin {plugin.name!r}"] = ownership.table_for(plugin, launch.kernel)
        self.launch, self._plugins = launch, plugins
        # The owner knows the hardware's limits, so it has the last word.
        self._pruners = sorted(plugins, key=lambda plugin: plugin is owner)
        self.validity = Validity(launch)
        self.tabled = TableLookup(launch, self.validity, tables, self._is_read)
        self.passed_over: dict[str, Config | None] = {}
        """Why configs and table entries went unused."""
        self._trail: list[tuple[Plugin | None, Sequence[Config]]] = []
        """Of the last pruning: the configs that went in, and then those that each pruner gave."""

    def configs(self) -> list[Config]:
        """The configs to try, best first, each with a warp count."""
        defaults, (pinned, general) = self.validity.defaults, self.tabled.configs()
        self.passed_over |= dict.fromkeys(self.tabled.notes)
        found = [config for entry in pinned for config in self._usable([entry], self._made_legal(entry))]
        # A table changes speed, and so must not cost the call its kernel.
        found += self._usable(general, self.pruned(general)) or self._usable([], self.pruned(defaults))
        return list(dict.fromkeys(found))

    def alternatives(self, config: Config) -> list[Config]:
        """Legal configs near this one, for the autotuner."""
        near = [other for other in neighbours(self.launch, config) if not self.validity.pruners_fault(other)]
        legal = [self._with_warps(made) for other in near for made in self._made_legal(other)]
        return [other for other in legal if not self.validity.mismatch(other)]

    def pruned(self, configs: Sequence[Config]) -> Sequence[Config]:
        self._trail = [(None, configs)]
        for plugin in self._pruners:
            pruned = self._ask(plugin, "kernport_prune_configs", configs) if configs else None
            if pruned is None:
                continue
            if (fault := self._first_fault(pruned)) and not self._first_fault(configs):
                plugin.set_aside(f"its pruner gave {self.launch.kernel.name} a config whose {fault}")
            else:
                self._trail.append((plugin, configs := pruned))
        return configs

    def _first_fault(self, configs: Sequence[Config]) -> str | None:
        return next(filter(None, map(self.validity.pruners_fault, configs)), None)

    def _made_legal(self, config: Config) -> Sequence[Config]:
        """As nearly as the pruners let it stand, even where they would prefer another."""
        pruned = self.pruned([config])
        same_tile = [other for other in pruned if other.meta == config.meta]
        return [config] if config in pruned else (same_tile or pruned)[:1]

    def _usable(self, entries: Sequence[Config], pruned: Iterable[Config]) -> list[Config]:
        """Those that suit the call, of what the pruners made of a table's `entries` or of the defaults."""
        configs = list(map(self._with_warps, pruned))
        if entries and not configs:
            self._pass_over(entries[0], "the pruner left nothing of it")
        unrounded = {config.source for config in configs if self.validity.unrounded(config)}
        for entry in entries:
            if entry.source in unrounded and (fault := self.validity.unrounded(entry)):
                raise TableError(f"{entry.source}: {fault}")
        usable = []
        for config in configs:
            if reason := self.validity.mismatch(config):
                self._pass_over(config, reason)
            else:
                usable.append(config)
        return usable

    def _pass_over(self, config: Config, reason: str) -> None:
        source = f"{config.source}: " if config.source else ""
        self.passed_over[f"{source}{config} does not suit this call: {reason}"] = config

    def _with_warps(self, config: Config) -> Config:
        if config.num_warps is not None:
            return config
        for plugin in self._plugins:
            if (warps := self._ask(plugin, "kernport_num_warps", [config])) is not None:
                return replace(config, num_warps=warps)
        return replace(config, num_warps=min(DEFAULT_WARPS, self.launch.profile.max_warps))

    def _ask(self, plugin: Plugin, hook: str, configs: Sequence[Config]) -> Any:
        try:
            return self._call(plugin, hook, configs)
        except HookError as error:
            self._blame(plugin, hook, error)
            return None

    def _call(self, plugin: Plugin, hook: str, configs: Sequence[Config]) -> Any:
        given = {"config": configs[0]} if hook == "kernport_num_warps" else {"configs": list(configs)}
        return plugin.call(hook, launch=self.launch, **given)

    def _blame(self, plugin: Plugin, hook: str, error: HookError) -> None:
        """A hook that copes with the kernel's own config is innocent, if another party brought a worse."""

        def chokes_on(config: Config) -> bool:
            with suppress(HookError):
                self._call(plugin, hook, [config])
                return False
            return True

        copes = not chokes_on(replace(self.validity.defaults[0], options={}))
        suspects = ((author, config) for author, configs in self._trail * copes for config in configs)
        author, config = next((suspect for suspect in suspects if chokes_on(suspect[1])), (None, None))
        cause = f"with {config}, {plugin.name}'s {error}"
        if author:
            author.set_aside(f"its pruner gave {self.launch.kernel.name} a bad config: {cause}")
        elif config and config.source:
            raise TableError(f"{config.source}: {cause}") from error
        else:
            for offered in self._trail[0][1]:  # a faulty schedule raises here, as its kernel's error
                self.launch.tile(offered)
                self.launch.footprint(offered)
            plugin.set_aside(str(error))

    def _is_read(self, config: Config, name: str) -> bool:
        """Plans the call, and sees whether a pruner, the schedule or a launch looks the key up."""
        key = _WatchedKey(name)
        configs = [replace(config, meta={key if k == name else k: v for k, v in config.meta.items()})]
        # Only the look-up counts here. A config that fails does so again in its turn, and is then blamed.
        with suppress(Exception):
            for plugin in self._pruners:
                configs = list(self._call(plugin, "kernport_prune_configs", configs) or configs)
            for plugin in self._plugins:
                self._call(plugin, "kernport_num_warps", configs)
            list_bindings(self.launch, replace(configs[0], num_warps=configs[0].num_warps or 1))
        return key.was_read


class _WatchedKey(str):
    """A dict compares a key of its own with an equal one that it is asked for, and so do all its copies."""

    was_read = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = super().__eq__(other) is True
        self.was_read |= is_equal
        return is_equal
