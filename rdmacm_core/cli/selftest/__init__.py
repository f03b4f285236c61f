"""`rdmacm selftest`: both ends of many connections in one process, through one device."""
