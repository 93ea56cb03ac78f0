"""A GGUF file's metadata as plain data, which the model, the tokenizer and the API all read."""
