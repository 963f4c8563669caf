"""One module for each `conformative` command that needs vLLM."""
