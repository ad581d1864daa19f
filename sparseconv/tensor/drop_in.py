"""The base of the drop-ins' tensors, which makes them pytrees.

Older versions of `fully_shard` look for features in pytrees alone, and so does checkpointing, when
it finds the devices whose random state it must keep.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sparseconv.backends.torch_internals import is_exporting, pytree
from sparseconv.tensor.sparse_tensor import HasFeatures


class DropInTensor(HasFeatures):
    """Its one leaf is its features. Pytrees match classes exactly, so each subclass registers."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        pytree.register_pytree_node(
            cls,
            lambda x: ([_leaf(x)], x),
            _with_leaf,
            flatten_with_keys_fn=lambda x: ([(pytree.GetAttrKey("features"), _leaf(x))], x),
        )

    def _members_for(self, features: Any) -> dict[str, Any]:
        """Those that change with the features. Nothing is checked: a leaf may be any object."""
        raise NotImplementedError


def _leaf(x: DropInTensor) -> Any:
    if is_exporting():
        raise RuntimeError(
            f"torch.export would freeze the sites of this {type(x).__name__} into the graph; "
            "build the model from sparseconv.nn, or use sparseconv.save_program"
        )
    return x.features


def _with_leaf(leaves: Iterable[Any], like: DropInTensor) -> DropInTensor:
    x = object.__new__(type(like))
    x.__dict__ = vars(like) | like._members_for(*leaves)
    return x
