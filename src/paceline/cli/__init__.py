"""The command line: one module a command, which only parses and prints."""
