"""Turns launches into calls of loaded code."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from castiron.backends.gpu.compiler import Routine
from castiron.backends.gpu.device import Call, Device, Matrix
from castiron.backends.gpu.frame import Code, Described, Launch
from castiron.ir.dims import substitute

Values = Mapping[Any, int]  # What a routine's arguments stand for.


class Launcher:
    """Traces and loads each distinct piece of code once."""

    def __init__(self, device: Device) -> None:
        self._device, self._loaded = device, dict[Code, tuple[object, list[Hashable]]]()

    def load(self, launches: Iterable[Launch]) -> None:
        """All at once, so that they compile side by side."""
        new = dict.fromkeys(each.code for each in launches if each.code not in self._loaded)
        traced = [Routine.of(code, self._device.target) for code in new]
        functions = self._device.load([routine for routine, _ in traced]) if traced else []
        self._loaded.update(zip(new, zip(functions, (keys for _, keys in traced), strict=True), strict=True))

    def keys(self, launch: Launch) -> list[Hashable]:
        """What its arguments stand for."""
        return self._loaded[launch.code][1]

    def call(self, launch: Launch, values: Values) -> Call:
        function, keys = self._loaded[launch.code]
        own = {"tasks": launch.tasks, "number": launch.numbers}

        def argument(key: Hashable) -> int | Matrix:
            if isinstance(key, Described):
                return Matrix(values[key.name], *(max(substitute(each, values), 1) for each in key[1:4]))
            return own[key[0]][key[1]] if isinstance(key, tuple) else values[key]

        return Call(function, launch.programs(self._device.target), list(map(argument, keys)))
