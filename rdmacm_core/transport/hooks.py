"""The pluggy hooks. They are for discovery only: traffic goes through plain objects."""

import pluggy

from rdmacm_core.transport.contract import Plugin

hookspec = pluggy.HookspecMarker("rdmacm")
hookimpl = pluggy.HookimplMarker("rdmacm")
"""The decorator that marks a plugin's `rdmacm_plugin` function."""


@hookspec
def rdmacm_plugin() -> Plugin:
    """Describe the plugin. Called once, when its name is first needed; open nothing here."""
    raise NotImplementedError
