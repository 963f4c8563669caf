"""The paper's subset of WritingPrompts, from any copy of the corpus."""
