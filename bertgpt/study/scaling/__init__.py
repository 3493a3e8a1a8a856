"""Scaling studies: laws, IsoFLOP minima, compute multipliers and forecasts, each with an interval.

N is a model's parameter count, D its training tokens, C its compute, and L its final loss. In shapes, R is the runs,
K the variables that a law has a term for, and S the draws from a posterior.
"""
