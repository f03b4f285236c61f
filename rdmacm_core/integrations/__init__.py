"""Adapters for other libraries. Each needs its library, and none is loaded unless imported."""
