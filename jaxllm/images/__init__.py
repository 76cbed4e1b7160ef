"""Pictures on the host: from a URL or a file to a vision tower's patches, and a prompt's tokens."""
