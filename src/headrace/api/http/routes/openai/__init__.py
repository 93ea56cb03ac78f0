"""OpenAI's dialect, with SGLang's extensions."""
