"""How each engine describes a request in spans: one module per dialect, listed in `registry`."""
