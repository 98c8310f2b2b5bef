"""Starting or joining Ray, and dividing its machines among replicas."""
