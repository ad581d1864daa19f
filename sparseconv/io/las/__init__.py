"""LAS and LAZ."""

from sparseconv.io.libraries import require

for _library in ("laspy", "lazrs", "pyproj"):
    require(_library)
