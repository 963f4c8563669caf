"""What a pair adds to vLLM's own server and batch runner."""
