"""A function together with the state that it carries from call to call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensorsmith.common.errors import ArgumentError, UnknownNameError
from tensorsmith.runtime import abi
from tensorsmith.runtime.description import Parameter

if TYPE_CHECKING:
    from tensorsmith.runtime.function import Function


class Session:
    """Owns the state of one stream of calls. `state` has its arrays by the names of their inputs,
    once there has been a call or the caller has put some there. It is for one thread at a time."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._carried = [p for p in function.inputs if p.name in function.state]
        self._changed_in_place = [p for p in self._carried if p.name in function._in_place]
        self.state: dict[str, NDArray[Any]] = {}
        self._owned: dict[str, NDArray[Any]] = {}

    def reset(self) -> None:
        """Start again, as a new session would."""
        self.state, self._owned = {}, {}

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """Take one step, with the inputs that are no state. Gives the outputs that are none."""
        function, pairs = self._function, self._function.state
        given = function._by_name(inputs, but=pairs)
        if unknown := self.state.keys() - pairs.keys():
            hint = f"the state is {', '.join(pairs) or 'empty'}"
            raise UnknownNameError(f"there is no state {min(unknown)!r}", hint=hint)
        for parameter in self._carried:
            if parameter.name not in self.state and not parameter.optional:
                self.state[parameter.name] = self._zeros(parameter, inputs)
        for name, axis in function._in_place.items():
            if axis and self.state[name] is not self._owned.get(name):
                self._move_in(name, axis)
        arguments = [
            self.state.get(p.name) if p.name in pairs else x
            for p, x in zip(function.inputs, given, strict=True)
        ]
        rooms = {pairs[p.name]: partial(self._room, p) for p in self._changed_in_place}
        values = function._call(arguments, rooms) if rooms else function._results(arguments)
        results = {p.name: x for p, x in zip(function.outputs, values, strict=True)}
        self.state = {name: results.pop(result) for name, result in pairs.items()}
        changed = ((name, self.state[name]) for name in function._in_place)
        self._owned = {name: array for name, array in changed if array.base is not None}
        return results

    def _move_in(self, name: str, axis: int) -> None:
        """Give state that grows along `axis` room for that, in the library's order."""
        given = np.asarray(self.state[name])
        array = _lying_in(np.empty(2 * given.size, given.dtype), given.shape, axis)
        array[...] = given
        self.state[name] = self._owned[name] = array

    def _room(self, parameter: Parameter, shape: tuple[int, ...]) -> NDArray[Any]:
        """The memory that the state is in, unless that is too small or is the caller's."""
        size, before = math.prod(shape), self.state.get(parameter.name)
        room = (
            before.base
            if before is not None and before is self._owned.get(parameter.name)
            else None
        )
        axis, dtype = self._function._in_place[parameter.name], abi.numpy_dtype(parameter.dtype)
        if room is None or room.size < size or (axis and not room.size):
            if axis:
                return np.empty(shape, dtype)  # The library writes any other memory row by row.
            grows = before is not None and np.shape(before) != shape
            room = np.empty(2 * size if grows else size, dtype)
        return _lying_in(room, shape, axis)

    def _zeros(self, parameter: Parameter, inputs: Mapping[str, Any]) -> NDArray[Any]:
        """An open size is that of another input, or else 0 if a step changes it."""
        function = self._function
        given = {**self.state, **inputs}
        known = {
            size: found
            for p in function.inputs
            if given.get(p.name) is not None
            for size, found in zip(p.shape or (), np.shape(given[p.name]), strict=False)
        }
        after = next(p for p in function.outputs if p.name == function.state[parameter.name])
        shape = []
        for size, then in zip(parameter.shape or (), after.shape or (), strict=True):
            if size == then and isinstance(size, str) and size not in known:
                raise ArgumentError(
                    f"no input tells the size {size} of the state {parameter.name!r}",
                    hint="fix it with `shapes`, or put a first array in `session.state`",
                )
            shape.append(size if isinstance(size, int) else known.get(size, 0))
        return np.zeros(shape, abi.numpy_dtype(parameter.dtype))


def _lying_in(room: NDArray[Any], shape: tuple[int, ...], axis: int) -> NDArray[Any]:
    """The start of `room`, with `axis` outermost."""
    stored = (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])
    array = room[: math.prod(shape)].reshape(stored)
    return np.moveaxis(array, 0, axis) if axis else array
