"""The cutoff safeguard: skip what was created before a revocation, and nothing later."""
