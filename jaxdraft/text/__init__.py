"""From users' files to token ids and loss masks."""
