"""Times the pair's server against a Transformers loop and against the instruct model alone."""
