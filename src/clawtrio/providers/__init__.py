"""Model APIs, with retries and failover."""
