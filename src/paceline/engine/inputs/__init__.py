"""From what a caller gives to a checked `Submission`. All of it runs on the caller's thread."""
