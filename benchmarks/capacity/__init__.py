"""How fast the simulator is, and how well it predicts."""
