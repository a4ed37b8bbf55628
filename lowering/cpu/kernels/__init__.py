"""A file for each family of kernels, and for each part that several of them share."""
