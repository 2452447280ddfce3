"""The ledger as a table, with a row for each request and a column for each cause, and SQL over it."""
