"""The proposers of draft tokens. `scheduling/speculation.py` decides which are verified."""
