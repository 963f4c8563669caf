"""The most diverse setting for a user's prompts, within a stated loss of quality."""
