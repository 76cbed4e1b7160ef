"""The cache: what each layer keeps, how layers form cache groups, and the arrays that hold it."""
