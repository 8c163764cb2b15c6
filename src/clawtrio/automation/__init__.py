"""Work that nobody is waiting for: cron jobs, heartbeats, webhooks and subagents."""
