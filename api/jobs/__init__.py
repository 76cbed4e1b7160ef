"""What all protocols share: a parsed body becomes a Job, which the engine runs."""
