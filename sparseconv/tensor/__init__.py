"""`SparseTensor`, and points, dense tensors and batches to and from it. Internal."""
