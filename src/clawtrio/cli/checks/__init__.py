"""What `clawtrio doctor` looks at."""
