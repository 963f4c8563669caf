"""A study: arms that are generated from the same prompts, scored alike and compared."""
