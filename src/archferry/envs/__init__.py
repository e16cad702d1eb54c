"""The design MDP as Gymnasium environments."""
