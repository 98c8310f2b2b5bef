"""What happens between two tokens: detokenising, stop strings and grammars."""
