"""The threads behind the library. None starts before it is needed or outlives its work."""
