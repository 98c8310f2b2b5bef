"""The policies, live and in simulation."""
