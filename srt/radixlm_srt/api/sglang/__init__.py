"""SGLang's native format: POST /generate."""
