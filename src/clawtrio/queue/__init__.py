"""Lanes, queue modes and overflow. No I/O."""
