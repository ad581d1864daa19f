"""Labelling scans of any size, and whole surveys, with a trained model."""
