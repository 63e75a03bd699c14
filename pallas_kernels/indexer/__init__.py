"""The indexer: scoring paged keys, and choosing the best of them."""
