"""Grids, the geometry of layers and kernel maps: sites, and no features. Internal."""
