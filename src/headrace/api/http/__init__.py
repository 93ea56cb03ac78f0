"""The HTTP server: SGLang's routes and OpenAI's."""
