"""Ways to reach the minimum of the cost."""
