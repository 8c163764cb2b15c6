"""Storage on one machine: transcripts and `sessions.json` as files, and everything else in a SQLite journal."""
