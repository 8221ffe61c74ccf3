"""The operations that users call: fit, add, evaluate, predict and the benchmark runs. This module imports no torch."""
