"""Replicas of the server on Ray Serve, and the front that routes requests to them."""
