"""Any table of requests: which column is which, and what its cells mean."""
