"""Search over notes and transcripts."""
