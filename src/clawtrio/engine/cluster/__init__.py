"""The engine as one of several nodes on a database. Nothing here is imported without one."""
