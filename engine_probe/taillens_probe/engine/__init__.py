"""A small, real inference engine to experiment on. Only model, attention, weights and runner need torch."""
