"""A request inside the engine: its settings, their checks, and the outputs drawn from it."""
