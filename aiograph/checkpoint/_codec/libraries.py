"""Values of NumPy and pandas as plain parts. Each function runs only once its library is imported."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from aiograph.checkpoint._codec.standard import portable_zone
from aiograph.checkpoint._codec.wire import Refused

PANDAS = {"DataFrame", "Series", "Categorical", "Timestamp", "Timedelta", "Period", "Interval"}
PANDAS |= {"NaTType", "NAType"}
PANDAS |= {f"{kind}Index" for kind in ("", "Range", "Multi", "Datetime", "Timedelta", "Period", "Interval")}
PANDAS.add("CategoricalIndex")


def split_array(value: Any) -> dict[str, Any]:
    dtype, shape = value.dtype, list(value.shape)
    if dtype.kind in "OT":
        return {"dtype": dtype.kind, "shape": shape, "data": [*value.flat]}
    if dtype.hasobject:
        raise Refused("is a NumPy array with fields of Python objects. Store value.tolist() instead")
    description = sys.modules["numpy"].lib.format.dtype_to_descr(dtype)
    return {"dtype": description, "shape": shape, "data": value.tobytes()}


def build_array(cls: type, description: Any, shape: list[int], data: Any) -> Any:
    numpy = sys.modules["numpy"]
    if description in ("O", "T"):
        array = numpy.fromiter(data, object, len(data)).astype(description).reshape(shape)
    else:
        dtype = numpy.lib.format.descr_to_dtype(description)
        if dtype.hasobject:
            raise ValueError("an array of objects")
        array = (
            numpy.frombuffer(data, dtype).reshape(shape).copy()
            if dtype.itemsize
            else numpy.zeros(shape, dtype)
        )
    return array if cls is numpy.ndarray else array[()]


def split_pandas(value: Any) -> dict[str, Any]:
    match type(value).__name__:
        case "DataFrame":
            data = [_split_column(column) for _, column in value.items()]
            return {"data": data, "index": value.index, "columns": value.columns, "attrs": value.attrs}
        case "Series":
            return {
                "data": _split_column(value),
                "index": value.index,
                "name": value.name,
                "attrs": value.attrs,
            }
        case "RangeIndex":
            return {"start": value.start, "stop": value.stop, "step": value.step, "name": value.name}
        case "MultiIndex":
            return {"levels": [*value.levels], "codes": [*value.codes], "names": [*value.names]}
        case "Categorical":
            return {"codes": value.codes, "categories": value.categories, "ordered": value.ordered}
        case "Timestamp":
            return {"utc": value.asm8, "zone": portable_zone(value.tzinfo, value)}
        case "Timedelta":
            return {"value": value.asm8}
        case "Period":
            return {"ordinal": value.ordinal, "freq": value.freqstr}
        case "Interval":
            return {"left": value.left, "right": value.right, "closed": value.closed}
        case "NaTType" | "NAType":
            return {}
    return {"data": _split_column(value), "name": value.name, "freq": getattr(value, "freqstr", None)}


def build_pandas(cls: Any, parts: dict[str, Any]) -> Any:
    pandas = sys.modules["pandas"]
    match cls.__name__:
        case "DataFrame":
            columns = {place: _build_column(*column) for place, column in enumerate(parts["data"])}
            made = cls(columns, index=range(len(parts["index"])))
            made.index, made.columns, made.attrs = parts["index"], parts["columns"], parts["attrs"]
        case "Series":
            made = _build_column(*parts["data"])
            made.index, made.name, made.attrs = parts["index"], parts["name"], parts["attrs"]
        case "RangeIndex" | "MultiIndex" | "Timedelta" | "Period" | "Interval":
            made = cls(**parts)
        case "Categorical":
            made = cls.from_codes(**parts)
        case "Timestamp":
            made = cls(parts["utc"])
            made = made.tz_localize("UTC").tz_convert(parts["zone"]) if parts["zone"] else made
        case "NaTType" | "NAType":
            made = pandas.NaT if cls.__name__ == "NaTType" else pandas.NA
        case _:
            column = _build_column(*parts["data"])
            made = pandas.Index(column, dtype=column.dtype, name=parts["name"], tupleize_cols=False)
            if parts["freq"] and cls.__name__ != "PeriodIndex":
                with suppress(ValueError):  # A calendar of the program's own has no name.
                    made.freq = parts["freq"]
    return made


def _split_column(column: Any) -> list[Any]:
    """Its values, the name of their type if they do not say it, and their time zone."""
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, sys.modules["numpy"].dtype):
        return [column.to_numpy(), None, None]
    if isinstance(dtype, pandas.CategoricalDtype):
        return [column.array, None, None]
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return [column.array.tz_convert(None).to_numpy(), None, portable_zone(dtype.tz, None)]
    for name in (str(dtype), repr(dtype)):
        with suppress(TypeError, NotImplementedError):
            if pandas.api.types.pandas_dtype(name) == dtype:
                return [[*column.array], name, None]
    raise Refused(f"has a column of type {dtype}, which has no name to load it by. Convert it with astype")


def _build_column(values: Any, name: str | None, zone: Any) -> Any:
    column = sys.modules["pandas"].Series(values, dtype=name or values.dtype)
    return column.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else column
