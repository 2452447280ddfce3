"""Answers a question about more requests than fit in memory whole, on threads or on a Dask cluster."""
