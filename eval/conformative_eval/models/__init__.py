"""The models that scoring uses. Torch is imported only for texts that the cache lacks."""
