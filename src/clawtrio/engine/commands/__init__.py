"""Slash commands. The engine answers them itself, and the model never sees them."""
