"""The methods of the protocol. Each module ends with a table of its own, `METHODS`."""
