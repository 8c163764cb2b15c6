"""Storage that several nodes share, in PostgreSQL."""
