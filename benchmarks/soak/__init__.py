"""Holds a real server at twice its capacity, and checks that it stays up and loses nothing."""
