"""Conformative decoding inside vLLM. The only package that imports vLLM."""
