"""Results in words: the phrases that every face shares, and the terminal report."""
