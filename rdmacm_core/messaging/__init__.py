"""The Messenger, which carries a connection's messages and transfers. It is private."""
