"""A model of the engine and its traffic from scrapes, for predictions."""
