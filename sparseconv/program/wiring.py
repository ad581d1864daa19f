"""Finds out from its bytecode whether a module's Python only wires layers together.

Such code reads settings, calls layers and recorded operations, and keeps their results in local
variables. It changes nothing else, and has no way to learn a cloud's size. What it records then
follows from its input's kind and from what it reads. All that is not known to be so is refused.
"""

from __future__ import annotations

import builtins
import dis
import re
from collections.abc import Iterator
from enum import Enum
from inspect import getattr_static
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from sparseconv.backends.torch_internals import hooked
from sparseconv.program.assumptions import MISSING, Assumptions
from sparseconv.program.pending import RECORDED

_LIBRARIES = "sparseconv.", "torch.nn.modules."
_CONSTANTS = type(None), bool, int, float, str, torch.dtype, torch.device
_BUILTINS = enumerate, isinstance, list, range, reversed, tuple, zip
_ERRORS = AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError
# The modules of our own whose functions take tensors to tensors, and keep nothing.
_OPERATIONS = "sparse_tensor", "MinkowskiOps", "MinkowskiFunctional", "functional"
# All that may be asked of a local variable, which holds a tensor, a layer or a list of those.
_MEMBERS = {"features", "F", "replace_feature", "with_features", "__dir__", "append", "pop"}
_MEMBERS |= {"coordinate_map_key", "coordinate_manager", "relu", "relu_", "add_"}
# Methods that a class of the user's may replace, since no call of its module runs them.
_IDLE = {"__init__", "__repr__", "__getstate__", "__setstate__", "__deepcopy__", "extra_repr"}
_IDLE |= {"train", "eval", "reset_parameters", "load_state_dict", "_load_from_state_dict"}

_SKIPPED = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "RESUME", "COPY_FREE_VARS"}
# By their beginnings, instructions that touch only the stack and the local variables.
_HARMLESS = (
    *("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "CONTAINS_OP", "IS_OP", "TO_BOOL"),
    *("BUILD_LIST", "BUILD_TUPLE", "BUILD_SLICE", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "LIST_"),
    *("CALL", "KW_NAMES", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "LOAD_ASSERTION_ERROR"),
    *("JUMP_", "POP_JUMP_", "GET_ITER", "FOR_ITER", "END_FOR", "UNPACK_SEQUENCE"),
    *("LOAD_CONST", "LOAD_FAST", "STORE_FAST", "DELETE_FAST"),
    *("POP_TOP", "COPY", "SWAP", "DUP_TOP", "ROT_"),
)


class _Instruction(NamedTuple):
    name: str
    argument: Any
    is_jump_target: bool


def only_wires(part: nn.Module, assumptions: Assumptions) -> bool:
    """It adds what the code reads to ``assumptions``, except the state of the modules."""
    reader = _Reader(part, assumptions)
    return all(map(reader.module_wires, part.modules()))


def is_library(value: type | FunctionType) -> bool:
    """A function's ``__module__`` would be that of the one that it wraps."""
    home = value.__module__ if isinstance(value, type) else value.__globals__.get("__name__", "")
    return home.startswith(_LIBRARIES)


def _instructions(function: FunctionType) -> Iterator[_Instruction]:
    """With only one thing in each, as some of Python's newer ones have two."""
    is_target = False
    for each in dis.get_instructions(function):
        is_target = is_target or each.is_jump_target
        if each.opname in _SKIPPED:
            continue
        parts = [(each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), each.argval)]
        if names := re.findall("LOAD_FAST|STORE_FAST", each.opname):
            parts = [*zip(names, each.argval if names[1:] else [each.argval], strict=True)]
        for name, argument in parts:
            yield _Instruction(name, argument, is_target)
            is_target = False


class _Reader:
    def __init__(self, part: nn.Module, assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self._own = {*map(id, (*part.modules(), *part.parameters(), *part.buffers()))}
        self._seen: set[tuple[int, int]] = set()
        self._code: dict[FunctionType, list[_Instruction]] = {}

    def module_wires(self, module: nn.Module) -> bool:
        kind, forward = type(module), self._assumptions.look_up(type(module), "forward")
        if hooked(module) or not isinstance(forward, FunctionType):
            return False
        libraries = [base for base in kind.__mro__ if is_library(base)]
        for name, value in (
            item
            for base in kind.__mro__[:-1]
            if base not in libraries
            for item in vars(base).items()
        ):
            is_code = callable(value) or isinstance(value, property | classmethod)
            is_reached = name.startswith("__") or any(hasattr(base, name) for base in libraries)
            if name in _MEMBERS or (is_code and is_reached and name not in {"forward", *_IDLE}):
                return False
        if not _MEMBERS.isdisjoint(vars(module)):
            return False
        return is_library(forward) or self._function_wires(forward, module)

    def _function_wires(self, function: FunctionType, owner: Any = MISSING) -> bool:
        """A method has an ``owner``."""
        if (id(function), id(owner)) in self._seen:
            return True
        self._seen.add((id(function), id(owner)))
        code, defaults, keywords = (
            self._assumptions.look_up(function, name)
            for name in ("__code__", "__defaults__", "__kwdefaults__")
        )
        if owner is not MISSING and not code.co_argcount:
            return False
        own = code.co_varnames[0] if owner is not MISSING else None
        if function not in self._code:
            self._code[function] = [*_instructions(function)]
        program, at = self._code[function], 0
        wants_length = False
        while at < len(program):
            name, argument, _ = program[at]
            at += 1
            if name == "LOAD_FAST" and argument == own:
                value = owner
            elif name == "LOAD_GLOBAL":
                value = self._assumptions.look_up(function.__globals__, argument)
                if value is MISSING:
                    value = getattr(builtins, argument, MISSING)
            elif name == "LOAD_DEREF" and function.__closure__ and argument in code.co_freevars:
                cell = function.__closure__[code.co_freevars.index(argument)]
                value = self._assumptions.look_up(cell, "cell_contents")
            elif wants_length or not _is_harmless(name, argument, own):
                return False
            else:
                continue
            while program[at].name == "LOAD_ATTR" and not program[at].is_jump_target:
                value, at = self._attribute(value, program[at].argument), at + 1
            if wants_length:  # of a container that is known by now, and not of a cloud
                is_sized = isinstance(value, nn.Module | list | tuple)
                if not (is_sized and program[at].name.startswith("CALL")):
                    return False
            wants_length = value is len
            if program[at].name == "STORE_ATTR" or not (wants_length or self._may_use(value)):
                return False
        return _is_constant((defaults, *(keywords or {}).values()))

    def _attribute(self, owner: Any, name: str) -> Any:
        """Without running any of its code. A method comes as a `_Method`."""
        if isinstance(owner, ModuleType):
            return self._assumptions.look_up(vars(owner), name)
        is_foreign = isinstance(owner, nn.Module) and id(owner) not in self._own
        is_object = getattr_static(owner, "__getattribute__") is vars(object)["__getattribute__"]
        if (
            is_foreign
            or not is_object
            or isinstance(owner, torch.Tensor)
            or not hasattr(owner, "__dict__")
        ):
            return MISSING
        if not isinstance(owner, nn.Module):
            self._assumptions.look_up(owner, "__class__")
            self._assumptions.look_up(vars(owner), name)
        self._assumptions.look_up(type(owner), name)
        found = getattr_static(owner, name, MISSING)
        if found is MISSING:  # a submodule, a parameter or a buffer
            return getattr(owner, name, MISSING) if isinstance(owner, nn.Module) else MISSING
        if isinstance(found, FunctionType) and name not in vars(owner):
            return _Method(found, owner)
        return found.__func__ if isinstance(found, staticmethod) else found

    def _may_use(self, value: Any) -> bool:
        if isinstance(value, _Method):
            return self._function_wires(*value)
        if type(value) is list:
            self._assumptions.keep(value)
            return all(map(_is_constant, value))
        if id(value) in self._own or _is_constant(value):
            return True
        if id(value) in map(id, (*RECORDED, *_BUILTINS, *_ERRORS)):
            return True
        if isinstance(value, type):
            return is_library(value) and hasattr(value, "features")
        if not isinstance(value, FunctionType):
            return False
        if is_library(value):
            return value.__module__.rpartition(".")[2] in _OPERATIONS
        return self._function_wires(value)


class _Method(NamedTuple):
    function: FunctionType
    owner: Any


def _is_harmless(name: str, argument: Any, own: str | None) -> bool:
    """An instruction whose operands could be any local variable. ``own`` names the first."""
    if name == "LOAD_ATTR":
        return argument in _MEMBERS
    if name == "STORE_ATTR":
        return argument == "features"
    return name.startswith(_HARMLESS) and not (name == "STORE_FAST" and argument == own)


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in _CONSTANTS or isinstance(value, Enum)
