"""Full-text search, for people and for the memory tools."""
