"""Makes a failing scenario smaller, for as long as it breaks the same rule."""

from dataclasses import MISSING, fields, is_dataclass, replace

_TIMINGS = 4
"""A change shifts all that follows it, so each is tried under several seeds."""


def shrink(scenario, fails):
    tried = set()
    while True:
        for smaller in _simpler(scenario):
            if smaller in tried:
                continue
            tried.add(smaller)
            if found := next(filter(fails, _retimed(smaller)), None):
                scenario = found
                break
        else:
            return scenario


def _retimed(scenario):
    return [scenario, *(replace(scenario, seed=seed) for seed in range(_TIMINGS))]


def _simpler(value):
    """`value` with one item left out, one field at its default or one number halved, at any depth."""
    if isinstance(value, tuple):
        for at in reversed(range(len(value))):
            yield value[:at] + value[at + 1 :]
        for at, item in enumerate(value):
            yield from ((*value[:at], simpler, *value[at + 1 :]) for simpler in _simpler(item))
    elif is_dataclass(value):
        for field, now in _chosen(value):
            if field.default is not MISSING:
                yield from (replace(value, **{field.name: each}) for each in (field.default, *_simpler(now)))
    elif type(value) is int and value > 1:
        yield value // 2


def _chosen(value):
    return [(field, now) for field in fields(value) if (now := getattr(value, field.name)) != field.default]


def source_of(value):
    """Python that makes `value`, without the fields that have their default."""
    if isinstance(value, tuple):
        items = [*map(source_of, value)]
        if len(items) > 1 and is_dataclass(value[0]) and sum(map(len, items)) > 80:
            return "(\n" + "".join(f"    {item},\n" for item in items) + ")"
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    if not is_dataclass(value):
        return repr(value)
    given = (
        f"{field.name}=" * (field.default is not MISSING) + source_of(now) for field, now in _chosen(value)
    )
    return f"{type(value).__name__}({', '.join(given)})"


def without(value, names):
    """`value` without the operations, faults, acts and settings that have these names."""
    if isinstance(value, tuple):
        kept = (item for item in value if getattr(item, "name", getattr(item, "kind", item)) not in names)
        return tuple(without(item, names) for item in kept)
    if not is_dataclass(value):
        return value
    return replace(
        value,
        **{
            field.name: field.default if field.name in names or now in names else without(now, names)
            for field, now in _chosen(value)
        },
    )
