"""Two runs side by side: what changed, by more than chance, and why."""
