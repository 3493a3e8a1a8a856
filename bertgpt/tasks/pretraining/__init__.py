"""Objectives that learn from plain text: causal and masked language modelling, span corruption and denoising."""
