"""CATCH: a context encoder, an RLlib PPO controller and an evaluator."""
