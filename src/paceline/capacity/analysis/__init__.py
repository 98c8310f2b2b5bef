"""What several runs say together: the knee of a load, and an A/B comparison."""
