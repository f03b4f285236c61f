"""Finds plugins in the entry-point group `rdmacm`, and loads each when it is first needed."""

import functools
import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import Distribution, EntryPoint, entry_points
from typing import get_args

import pluggy

from rdmacm_core.errors import ConfigError
from rdmacm_core.runtime import signals
from rdmacm_core.transport import hooks
from rdmacm_core.transport.contract import CONTRACT_VERSION, Backend, BackendSpec, Plugin, Transport
from rdmacm_core.transport.settings import TransportSettings, did_you_mean, quoted

log = logging.getLogger("rdmacm.plugins")

DEFAULT_ORDER = "rdma"
"""The URL scheme, and the entry of `transports`, that stands for every backend with a rank."""


@dataclass(frozen=True, slots=True, eq=False)
class Fabric:
    """One backend of one plugin, loaded."""

    plugin: Plugin
    spec: BackendSpec
    transport: Transport

    def __str__(self) -> str:
        return f"{self.spec.name} {self.plugin.name}"


class Registry:
    def __init__(self) -> None:
        self.failures: dict[str, str] = {}
        """Why each plugin, or "backend plugin" pair, that was tried could not be loaded."""
        self.removals = 0
        """Settings that were checked before the last one may belong to a plugin that is gone."""
        self._plugins: dict[str, Plugin] = {}
        self._announced: set[str] = set()
        self._forget_transports()

    def _forget_transports(self) -> None:
        self._lock = threading.RLock()
        self._fabrics: dict[str, list[Fabric]] = {}
        self._selections: dict[tuple[tuple[str, ...], str | None, bool], list[Fabric]] = {}

    @functools.cached_property
    def _entry_points(self) -> dict[str, EntryPoint]:
        found: dict[str, EntryPoint] = {}
        for entry in entry_points(group="rdmacm"):
            first = found.setdefault(entry.name, entry)
            if first.value != entry.value:
                if _is_ours(entry):  # Nothing displaces our own.
                    first, entry = entry, first
                    found[entry.name] = first
                self._fail(f"{entry.name} ({entry.value})", f"{first.value} already has that name")
        return found

    def names(self) -> list[str]:
        """Every plugin's name, without loading any."""
        return sorted({*self._entry_points, *self._plugins})

    def register(self, namespace: object) -> Plugin:
        """Add a plugin that has no entry point: a module or object with the hook."""
        with signals.deferred, self._lock:
            plugin = _call_hook(namespace)
            if plugin.name in self.names():
                raise ConfigError(f"a transport named {plugin.name!r} is already installed")
            self._plugins[plugin.name] = plugin
            self._selections.clear()
            return plugin

    def unregister(self, name: str) -> None:
        """Undo `register`. Ids that are open on the plugin carry on."""
        with signals.deferred, self._lock:
            self.removals += 1
            self._plugins.pop(name, None)
            self._fabrics.pop(name, None)
            self._selections.clear()

    def plugin(self, name: str) -> Plugin:
        """The plugin of that name, or a `ConfigError` that says why there is none."""
        if loaded := self._plugins.get(name):
            return loaded
        with signals.deferred, self._lock:
            if name not in self._plugins and name in self._entry_points:
                self._load(name)
            if name in self._plugins:
                return self._plugins[name]
        if name in self.failures:
            raise ConfigError(f"transport {name!r} failed to load: {self.failures[name]}")
        hint = did_you_mean(name, self.names())
        raise ConfigError(f"unknown transport {name!r}{hint}; installed: {', '.join(self.names())}")

    def plugins(self) -> list[Plugin]:
        """Load them all. Those that fail are left out, and are in `failures`."""
        with signals.deferred, self._lock:
            for name in self._entry_points.keys() - self._plugins.keys():
                self._load(name)
            return [self._plugins[name] for name in sorted(self._plugins)]

    def select(
        self, entries: Sequence[str] | None, backend: str | None = None, *, shortcuts: bool = False
    ) -> list[Fabric]:
        """The fabrics to try, in order, for entries such as "roce", "roce:kernel" and "rdma".

        With `shortcuts`, the default order includes the backends that reach only this host.
        """
        key = (DEFAULT_ORDER,) if entries is None else tuple(entries), backend, shortcuts
        if selection := self._selections.get(key):
            return selection
        with signals.deferred, self._lock:
            if key not in self._selections:
                self._selections[key] = self._select(*key)
            return self._selections[key]

    def _select(self, entries: Sequence[str], backend: str | None, shortcuts: bool) -> list[Fabric]:
        _check_backend(backend)
        named = {split_entry(entry)[0] for entry in entries}
        fabrics: dict[Fabric, None] = {}
        for name, only in map(split_entry, entries):
            if name == DEFAULT_ORDER:
                wanted = [
                    it for it in self._default_order(named) if shortcuts or not it[1].same_host
                ]
            else:
                wanted = [(self.plugin(name), spec) for spec in self.plugin(name).backends]
            for plugin, spec in wanted:
                if {backend, only} <= {None, spec.name} and (fabric := self._fabric(plugin, spec)):
                    fabrics[fabric] = None
        if not fabrics:
            causes = "".join(f"; {what}: {why}" for what, why in self.failures.items())
            subject = "any default transport" if entries == (DEFAULT_ORDER,) else ", ".join(entries)
            raise ConfigError(f"there is no {backend or 'usable'} backend for {subject}{causes}")
        return list(fabrics)

    def _default_order(self, named: set[str]) -> list[tuple[Plugin, BackendSpec]]:
        """Warns once of a package that gets ahead of our own, unless the operator has named it."""
        ranked = [
            (plugin, spec)
            for plugin in self.plugins()
            for spec in plugin.backends
            if spec.default_rank is not None
        ]
        ranked.sort(key=lambda pair: pair[1].default_rank or 0)
        entries = [self._entry_points.get(plugin.name) for plugin, _ in ranked]
        for place, ((plugin, _), entry) in enumerate(zip(ranked, entries, strict=True)):
            if not entry or _is_ours(entry) or plugin.name in named | self._announced:
                continue
            behind = zip(ranked[place:], entries[place:], strict=True)
            if ours := next((pair for pair, other in behind if other and _is_ours(other)), None):
                self._announced.add(plugin.name)
                log.warning(
                    "rdma:// tries the plugin %s (%s) before %s %s; to choose the order, set "
                    'transports, as in ["%s", "rdma"]',
                    *(plugin.name, entry.value, ours[1].name, ours[0].name, plugin.name),
                )
        return ranked

    def _fabric(self, plugin: Plugin, spec: BackendSpec) -> Fabric | None:
        loaded = self._fabrics.setdefault(plugin.name, [])
        for fabric in loaded:
            if fabric.spec is spec:
                return fabric
        try:
            loaded.append(Fabric(plugin, spec, spec.load()))
        except Exception as error:
            self._fail(f"{spec.name} {plugin.name}", f"{type(error).__name__}: {error}")
            return None
        return loaded[-1]

    def _load(self, name: str) -> None:
        if name in self.failures:
            return
        try:
            plugin = _call_hook(self._entry_points[name].load())
            if plugin.name != name:
                raise ConfigError(f"its entry point is {name!r} but its name is {plugin.name!r}")
        except (Exception, SystemExit) as error:
            self._fail(name, f"{type(error).__name__}: {error}")
        else:
            self._plugins[name] = plugin

    def _fail(self, what: str, why: str) -> None:
        if what not in self.failures:
            log.warning("plugin %s failed to load: %s", what, why)
        self.failures[what] = why


def split_entry(entry: str) -> tuple[str, str | None]:
    """An entry of `transports` as a name, and the backend if it gives one."""
    name, colon, backend = (part.strip() for part in entry.partition(":"))
    return name, _check_backend(backend.lower() if colon else None)


def _check_backend(backend: str | None) -> str | None:
    if backend not in (None, *get_args(Backend)):
        raise ConfigError(f"backend must be 'kernel' or 'soft', not {quoted(backend)}")
    return backend


def _is_ours(entry: EntryPoint) -> bool:
    return entry.dist is not None and _package_name(entry.dist) == "rdmacm"


@functools.cache
def _package_name(package: Distribution) -> str:
    return package.name  # This reads a file each time.


_fallbacks_logged: set[str] = set()


def note_fallback(chosen: object, refusals: Sequence[tuple[object, object]]) -> None:
    """Say once that a soft backend stands in for a device, and why.

    `chosen` is a fabric or its name, and `refusals` pairs those passed over with their reasons.
    """
    if refusals and (name := str(chosen)).startswith("soft ") and name not in _fallbacks_logged:
        _fallbacks_logged.add(name)
        reasons = "; ".join(f"{fabric}: {refusal}" for fabric, refusal in refusals)
        logging.getLogger("rdmacm.cm").info("falling back to %s (%s)", chosen, reasons)


def _call_hook(namespace: object) -> Plugin:
    # A manager for each plugin, so that one's failure cannot cut short a call to the others.
    manager = pluggy.PluginManager("rdmacm")
    manager.add_hookspecs(hooks)
    manager.register(namespace)
    manager.check_pending()
    results = manager.hook.rdmacm_plugin()
    if len(results) != 1 or not isinstance(plugin := results[0], Plugin):
        raise ConfigError("it needs an @hookimpl named rdmacm_plugin that returns a Plugin")
    if plugin.contract_version != CONTRACT_VERSION:
        raise ConfigError(
            f"plugin {plugin.name!r} is written for contract version {plugin.contract_version}, "
            f"and this rdmacm has version {CONTRACT_VERSION}"
        )
    if not issubclass(plugin.settings, TransportSettings):
        raise ConfigError(f"the settings of {plugin.name!r} must derive from TransportSettings")
    return plugin


registry = Registry()
os.register_at_fork(after_in_child=registry._forget_transports)
register_plugin = registry.register
"""Add a plugin that has no entry point, and return its `Plugin`.

It takes a module or an object that has the hook, and raises `ConfigError` if the hook is missing or
the name is taken.
"""
unregister_plugin = registry.unregister
"""Remove the plugin of that name. Ids that are open on it carry on."""
