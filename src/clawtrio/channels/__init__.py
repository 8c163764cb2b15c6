"""Chat services: one file for each, and the behaviour that they share."""
