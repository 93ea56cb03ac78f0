"""One class for each GGUF architecture. Each undoes what llama.cpp's converter does to that family."""
