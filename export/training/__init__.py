"""Training of the RPN head."""
