"""A naive float64 model of the engine, written from its specification and sharing no code with it."""
