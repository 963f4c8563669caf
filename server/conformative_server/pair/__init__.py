"""Which two models, and whether they fit each other and the machine. No weights are loaded."""
