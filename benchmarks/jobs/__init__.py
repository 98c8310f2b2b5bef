"""Bulk jobs and decisions."""
