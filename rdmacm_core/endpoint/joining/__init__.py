"""How further rails join a connection: the client's dialer, and the listener's admission."""
