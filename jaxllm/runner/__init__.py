"""Runs steps on the device: compiled programs, heads, block moves and the memory plan."""
