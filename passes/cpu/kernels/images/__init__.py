"""Choosing kernels for the layers of images and of sound."""
