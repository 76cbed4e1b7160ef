"""From a hub id or a folder to a model's config and parameters."""
