"""The engine: sessions, turns, commands and housekeeping."""
