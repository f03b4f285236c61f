"""Connections and listeners. Their public names are in `rdmacm_core` and `rdmacm_core.aio`."""
