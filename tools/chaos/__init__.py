"""The example project under load and faults, judged by a checker that knows none of our tables."""
