"""Asking a trained model about text."""
