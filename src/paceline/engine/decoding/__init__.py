"""What happens between two tokens: detokenising, stop strings, grammars, thoughts and calls."""
