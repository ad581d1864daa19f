"""Scores and pictures of labelled scans."""
