"""The connection manager. It knows no transport by name; its names are in `rdmacm_core`."""
