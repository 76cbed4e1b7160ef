"""One adapter for each protocol: a body that becomes a Job, and a Reply that writes its events."""
