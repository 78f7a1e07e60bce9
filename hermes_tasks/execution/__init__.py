"""Running one call: the gate, its steps, and the operations that a call can ask for."""
