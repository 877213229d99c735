"""HTTP routes and wire types: OpenAI's, and SGLang's native ones."""
