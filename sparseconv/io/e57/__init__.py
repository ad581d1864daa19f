"""ASTM E57, the exchange format of terrestrial scanners."""
