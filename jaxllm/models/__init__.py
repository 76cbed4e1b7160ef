"""Models as pure Flax functions: shared layers, one decoder, and one small file per family."""
