"""A listener: its ids, and its handshakes with new clients and with rails that join."""
