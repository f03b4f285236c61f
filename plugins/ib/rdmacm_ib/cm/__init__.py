"""The IB Communication Manager: codecs and a state machine, with no I/O in either."""
