"""What makes a direct call on one CPU brief."""
