"""From a record of operations to the programs that compute what is still wanted of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import torch

from sparseconv.program import passes
from sparseconv.program.operations import Normalise, Pool
from sparseconv.program.program import ABSENT, Builder, Kind, Program, Type

# Entry n of a record defines value n: its operation's class or None for an input, the arguments of
# that class, the inputs, and then the fields of its `Type`. It is a plain tuple, to be quick.
# An input's arguments are its address if it is a weight that stays there, and else None.
Entry: TypeAlias = tuple[Any, Any, tuple[int, ...], Kind, torch.dtype, int, int, bool]
_OPERATION: Final = 0
_ARGUMENTS: Final = 1
_INPUTS: Final = 2
_KIND: Final = 3
_GRID: Final = 6
_NEEDS_GRADIENT: Final = 7


class Piece(NamedTuple):
    """A fused program, and where its values stand in the record."""

    program: Program
    entries: dict[int, int]  # by value, for all but second outputs
    statistics: dict[int, int]  # the outputs that hold a batch's, by the entry of their norm
    residents: tuple[int, ...]  # the inputs that stay at their address
    addresses: dict[int, int]  # of those, by their entries


def split(record: Sequence[Entry], wanted: Sequence[int], tracked: Sequence[int]) -> list[Piece]:
    """Pieces that give the ``wanted`` features, and the statistics of the ``tracked`` norms.

    A user can hook a wanted tensor, or ask for its gradient. Autograd must then see every later use
    of it, so a piece ends there.
    """
    needed = {*wanted, *tracked}
    steps = []
    for number in reversed(range(len(record))):
        entry = record[number]
        if number in needed and entry[_KIND] is Kind.FEATURES and entry[_OPERATION] is not None:
            needed.update(entry[_INPUTS])
            steps.append(number)
    read = {value for number in steps for value in record[number][_INPUTS]}
    ends = {number for number in wanted if number in read and record[number][_NEEDS_GRADIENT]}

    pieces, later = [], set(wanted)
    while steps:  # from the last
        size = next((place for place, n in enumerate(steps) if place and n in ends), len(steps))
        own, steps = steps[:size][::-1], steps[size:]
        pieces.append(_piece(record, own, later, set(tracked)))
        later.update(value for number in own for value in record[number][_INPUTS])
    return pieces[::-1]


def _piece(record: Sequence[Entry], own: list[int], wanted: set[int], tracked: set[int]) -> Piece:
    builder, is_own = Builder(), set(own).__contains__
    values, inputs, residents, statistics = {ABSENT: ABSENT}, [], [], {}
    # Features that are given come with their grid. Any other grid is made from these.
    given = {n for number in own for n in record[number][_INPUTS] if n != ABSENT and not is_own(n)}
    given = {n for n in given if record[n][_KIND] is Kind.FEATURES}
    given |= {record[number][_GRID] for number in given}

    def value_of(number: int) -> int:
        if number in values:
            return values[number]
        kind, arguments, sources = record[number][:_KIND]
        made = Type(*record[number][_KIND:])
        made = made._replace(grid=value_of(made.grid))
        if kind is None or number in given:
            inputs.append(value := builder.value(made))
            if kind is None and arguments is not None:
                residents.append(value)
        else:
            operation = kind(*arguments)
            second = [operation.second_output(made)] if kind in (Normalise, Pool) else []
            value, *others = builder.add(operation, [*map(value_of, sources)], made, *second)
            if number in tracked:
                statistics[number] = others[0]
        values[number] = value
        return value

    made = [value_of(number) for number in own]
    outputs = [value for number, value in zip(own, made, strict=True) if number in wanted]
    program = passes.fuse(builder.finish(inputs, [*outputs, *statistics.values()]))
    entries = {value: number for number, value in values.items() if number != ABSENT}
    addresses = {entries[value]: record[entries[value]][_ARGUMENTS] for value in residents}
    return Piece(program, entries, statistics, tuple(residents), addresses)
