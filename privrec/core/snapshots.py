"""Nested plain values and arrays in one checked safetensors file, with no pickle."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from privrec.core.files import check_version, damaged, replacing, writing

SNAPSHOT_FORMAT = 1
_LAYOUT, _CHECKSUM = "layout", "checksum"
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def write_snapshot(path: Path, content: object) -> None:
    """Owner-only, and whole or not at all. Raises `TypeError` for what cannot be stored."""
    tensors: dict[str, np.ndarray] = {}
    layout = {"format_version": SNAPSHOT_FORMAT, "content": _take_apart(content, tensors)}
    tensors[_LAYOUT] = np.frombuffer(json.dumps(layout).encode(), np.uint8)
    tensors[_CHECKSUM] = np.array([_checksum(tensors)], np.uint32)
    with writing(path), replacing(path, owner_only=True) as partial:
        try:
            safetensors.numpy.save_file(tensors, partial)
        except SafetensorError as error:
            raise OSError(str(error)) from None


def read_snapshot(path: Path) -> Any:
    """A damaged file, or one of a later format, is refused by name."""
    try:
        tensors = safetensors.numpy.load_file(path)
        layout, stated = json.loads(tensors[_LAYOUT].tobytes()), tensors.pop(_CHECKSUM).tolist()
    except (OSError, SafetensorError, KeyError, ValueError, TypeError) as error:
        raise damaged(path, error) from None
    check_version(path, layout, SNAPSHOT_FORMAT)
    if stated != [_checksum(tensors)]:
        raise damaged(path, "its checksum is wrong")
    return _put_together(layout["content"], tensors)


def _checksum(tensors: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _take_apart(value: object, tensors: dict[str, np.ndarray]) -> Any:
    """JSON in which each collection, and each array moved to `tensors`, is [kind, content]."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiub":
        name = str(len(tensors))
        tensors[name] = np.asarray(value, order="C")
        return ["array" if isinstance(value, np.ndarray) else "scalar", name]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return ["dict", [_take_apart(pair, tensors) for pair in value.items()]]
    if isinstance(value, list | tuple | set | frozenset) and type(value) in _COLLECTIONS.values():
        return [type(value).__name__, [_take_apart(each, tensors) for each in value]]
    raise TypeError(f"a value of type {type(value).__name__} cannot be stored")


def _put_together(layout: Any, tensors: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(layout, list):
        return layout
    kind, content = layout
    if kind in ("array", "scalar"):
        return tensors[content] if kind == "array" else tensors[content][()]
    return _COLLECTIONS.get(kind, dict)(_put_together(each, tensors) for each in content)
