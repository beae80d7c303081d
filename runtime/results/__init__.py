"""What a search returns, and how it is drawn."""
