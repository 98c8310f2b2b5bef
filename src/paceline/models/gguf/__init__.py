"""A GGUF file as a source, read by undoing what llama.cpp's converter did to a checkpoint."""
