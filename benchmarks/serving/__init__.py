"""What the page and replicas cost."""
