"""Semantic segmentation of scans: load a trained model and label points with it."""

from .labelling.many_files import label_scans
from .labelling.segmenter import Segmenter, load

__all__ = ["Segmenter", "label_scans", "load"]
