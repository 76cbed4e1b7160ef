"""The cache manager: finds prefixes, allocates, forks and frees, for every cache group."""
