"""OpenClaw's gateway protocol and HTTP endpoints, on one port."""
