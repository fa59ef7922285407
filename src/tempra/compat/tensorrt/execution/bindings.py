"""TensorRT 8's calls, which know tensors by number. Each profile has its own run of numbers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from tempra.compat.tensorrt.foundation.enums import TensorIOMode
from tempra.errors import InputError


def _by_binding(method: str) -> Any:
    def call(self: Any, binding: int | str, *more: Any) -> Any:
        return getattr(self, method)(self._name_of(binding), *more)

    return call


class EngineBindings:
    has_implicit_batch_dimension = False
    max_batch_size = 1
    num_io_tensors = num_optimization_profiles = 0
    _tensors: Any

    def __len__(self) -> int:
        return self.num_io_tensors

    def __iter__(self) -> Iterator[str]:
        return (x.name for x in self._tensors)

    def __getitem__(self, key: int | str) -> Any:
        return self.get_binding_index(key) if isinstance(key, str) else self._tensors[key].name

    @property
    def num_bindings(self) -> int:
        return self.num_io_tensors * self.num_optimization_profiles

    def get_binding_index(self, name: str) -> int:
        names = [self.get_binding_name(index) for index in range(self.num_bindings)]
        return names.index(name) if name in names else -1

    def get_binding_name(self, index: int) -> str | None:
        profile, number = divmod(index, self.num_io_tensors)
        name = self._tensors[number].name + f" [profile {profile}]" * (profile > 0)
        return name if index in range(self.num_bindings) else None

    def _name_of(self, binding: int | str) -> str:
        name = binding if isinstance(binding, str) else self.get_binding_name(binding)
        return re.sub(r" \[profile \d+\]$", "", name or f"binding {binding}")

    _mode_of = _by_binding("get_tensor_mode")
    _profile_shape_of = _by_binding("get_tensor_profile_shape")
    get_binding_dtype = _by_binding("get_tensor_dtype")
    get_binding_format = _by_binding("get_tensor_format")
    get_binding_shape = _by_binding("get_tensor_shape")
    get_location = _by_binding("get_tensor_location")
    is_shape_binding = _by_binding("is_shape_inference_io")

    def binding_is_input(self, binding: int | str) -> bool:
        return bool(self._mode_of(binding) == TensorIOMode.INPUT)

    def get_profile_shape(self, profile_index: int, binding: int | str) -> Any:
        return self._profile_shape_of(binding, profile_index)


class ContextBindings:
    engine: Any = None
    active_optimization_profile: int

    def _name_of(self, binding: int | str) -> Any:
        return self.engine._name_of(binding)

    _set_shape_of = _by_binding("set_input_shape")
    get_binding_shape = _by_binding("get_tensor_shape")
    get_strides = _by_binding("get_tensor_strides")

    def set_binding_shape(self, binding: int | str, shape: Sequence[int]) -> Any:
        return self._set_shape_of(binding, shape)

    def _addresses_in(self, bindings: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        """The list may hold all profiles' bindings, or those of one."""
        count = len(self.engine)
        first = count * self.active_optimization_profile if len(bindings) > count else 0
        if len(bindings) < first + count:  # Or some would keep the last run's addresses.
            raise InputError(f"there are {len(bindings)} bindings, and {first + count} are needed")
        return zip(self.engine, bindings[first : first + count], strict=True)
