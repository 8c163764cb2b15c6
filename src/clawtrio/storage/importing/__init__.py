"""Converts the SQLite state of OpenClaw 2026.9 to the files that clawtrio keeps."""
