"""What may be stored of a source's text. docs/privacy.md gives the rules."""
