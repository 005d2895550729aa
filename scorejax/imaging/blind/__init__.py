"""Blind deconvolution: estimating the blur kernel of a photograph.

The package runs in NumPy. One estimate passes through dozens of array shapes, and JAX would compile
a program for each.
"""
