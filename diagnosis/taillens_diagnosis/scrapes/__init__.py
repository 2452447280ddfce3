"""A diagnosis from gauges, counters and histograms, for runs with no spans or only a sample of them."""
