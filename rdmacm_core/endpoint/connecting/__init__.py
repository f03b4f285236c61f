"""A client: which paths it tries for a connection, and for its further rails."""
