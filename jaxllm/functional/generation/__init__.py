"""`generate`: decoding over the paged cache, as one pure computation."""
