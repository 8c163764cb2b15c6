"""Transcript entries, their tree and their token totals. The only importer of the C module."""
