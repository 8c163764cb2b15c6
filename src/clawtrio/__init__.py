"""An engine that keeps a chat agent's conversations in order."""
