"""Loads the example plugin without installing it."""

import types
from contextlib import contextmanager
from pathlib import Path

from rdmacm_core.transport import register_plugin, unregister_plugin

EXAMPLES = Path(__file__).parents[2] / "examples"
SOURCE = EXAMPLES / "unix-transport" / "rdmacm_unix.py"


def load_example(source=None):
    """A new copy of the module, from its own source or an edited one."""
    module = types.ModuleType("rdmacm_unix")
    exec(compile(source or SOURCE.read_text(), SOURCE, "exec"), module.__dict__)
    return module


@contextmanager
def registered(namespace):
    plugin = register_plugin(namespace)
    try:
        yield plugin
    finally:
        unregister_plugin(plugin.name)
