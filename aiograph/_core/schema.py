"""A graph's keys: their reducers and first values, and how state is shown to a node."""

from __future__ import annotations

import inspect
import operator
from collections import abc
from collections.abc import Callable, Container, Iterable
from typing import Any, get_origin

from aiograph import _foreign
from aiograph._excluded import Field, excluding, has_exclusions
from aiograph._hints import Unresolved, defaults_of, fields_of, is_pydantic, unwrap
from aiograph._marks import fold_of, stamp_of
from aiograph.constants import END, INTERRUPT, ROOT, START
from aiograph.managed import Computed, Formerly, IsLastStep, Lifetime, RemainingSteps

Values = dict[str, Any]
Reducer = Callable[[Any, Any], Any]
Reader = Callable[[Values, int], Any]
"""Makes a node's input from the state and the number of steps that remain."""

_CONCRETE: dict[Any, type] = {
    **dict.fromkeys((abc.Sequence, abc.MutableSequence), list),
    **dict.fromkeys((abc.Set, abc.MutableSet), set),
    **dict.fromkeys((abc.Mapping, abc.MutableMapping), dict),
}
_LANGGRAPH_COMPUTED = {"RemainingStepsManager": RemainingSteps, "IsLastStepManager": IsLastStep}


class Schema:
    """The union of every schema that a graph names. It does not change after `compile()`."""

    def __init__(self, classes: Iterable[Any]) -> None:
        self.classes = tuple(classes)
        self.keys: dict[str, Any] = {}
        """The keys that hold a value, in order, each with its type."""
        self.reducers: dict[str, Reducer] = {}
        self.empties: dict[str, Callable[[], Any]] = {}
        self.defaults: dict[str, Callable[[], Any]] = {}
        self.computed: dict[str, Callable[[int], Any]] = {}
        self.fleeting: set[str] = set()
        self.unguarded: set[str] = set()
        """Keys without a reducer of which a step's last write wins."""
        self.stamps: dict[str, Callable[[Any], None]] = {}
        self.unstored: set[str] = set()
        self.unstorable: set[str] = set()
        """Keys that must not be stored, and that have no default to load as."""
        self.partly_stored: dict[str, Field] = {}
        """Keys with an excluded field inside their value, or that are excluded for some values."""
        self.renamed: dict[str, str] = {}
        self.aliases: dict[str, str] = {}
        self._fields = {id(cls): fields_of(cls) for cls in self.classes}
        self.is_root = self._fields[id(self.classes[0])] is None
        if self.is_root:
            self._add_key(ROOT, self.classes[0])
            if has_exclusions(self.classes[0]):
                self.partly_stored[ROOT] = Field(self.classes[0], None, False)
        else:
            for cls in self.classes:
                self._add_class(cls)
        self.writable = frozenset(self.keys)
        self.is_dict = all(isinstance(cls, type) and issubclass(cls, dict) for cls in self.classes)
        """If so, showing the state to a node runs no code of the program's."""
        self.with_own_reducer = frozenset(
            key for key, fn in self.reducers.items() if fn is not operator.add and fold_of(fn) is None
        )
        """The keys whose reducer is the program's, and so may change its arguments in place."""
        self.stores_all = not (self.unstored or self.partly_stored)
        for old, new in self.renamed.items():
            if old in self.keys:
                raise ValueError(f"{old!r} is a key and also a former name of {new!r}. Drop one of the two.")

    def _add_class(self, cls: Any) -> None:
        for name, hint in (self._fields[id(cls)] or {}).items():
            if name in (START, END, INTERRUPT, ROOT):
                raise ValueError(f"The key {name!r} is reserved. Give it another name.")
            self._add_key(name, hint)
        for name, make in defaults_of(cls):
            if name in self.keys:
                self.defaults.setdefault(name, make)
        if is_pydantic(cls):
            for name, info in cls.model_fields.items():
                if isinstance(alias := info.validation_alias or info.alias, str):
                    self.aliases[alias] = name
        for name, field in excluding(cls).items():
            if field.info is None or not field.info.exclude:
                self.partly_stored.setdefault(name, field)
            else:
                (self.unstorable if field.is_required and builder_of(cls) else self.unstored).add(name)

    def _add_key(self, name: str, hint: Any) -> None:
        (bare, extras), reducer = unwrap(hint), None
        for extra in extras:
            if _foreign.is_foreign(extra) and getattr(extra, "__name__", None) in _LANGGRAPH_COMPUTED:
                extra = unwrap(_LANGGRAPH_COMPUTED[extra.__name__])[1][0]
            _foreign.refuse(extra, f"The annotation of the key {name!r}")
            if isinstance(extra, Computed):
                self.computed[name] = extra.of_remaining
                return
            if isinstance(extra, Formerly):
                self.renamed.update(dict.fromkeys(extra.names, name))
            elif issubclass(extra if isinstance(extra, type) else type(extra), Lifetime):
                if extra.lasts != "thread":
                    (self.fleeting if extra.lasts == "step" else self.unstored).add(name)
                if extra.lasts == "step" or not extra.guard:
                    self.unguarded.add(name)
            elif callable(extra):
                reducer = extra  # The outermost one counts, so it can override that of an alias.
        if reducer is not None:
            self._add_reducer(name, reducer, bare)
        self.keys.setdefault(name, bare)

    def _add_reducer(self, name: str, reducer: Any, bare: Any) -> None:
        if isinstance(reducer, type) and issubclass(reducer, Unresolved):
            raise ValueError(
                f"The reducer {reducer.__name__!r} of the key {name!r} cannot be found, because the "
                "annotation is a string. Define the reducer at the top level of the schema's module."
            )
        try:
            inspect.signature(reducer).bind(None, None)
        except TypeError:
            raise ValueError(
                f"Invalid reducer for the key {name!r}: {getattr(reducer, '__name__', reducer)}"
                f"{inspect.signature(reducer)} must take two values, as in (old, new) -> value."
            ) from None
        except ValueError:
            pass  # A built-in without a signature, such as max.
        known = self.reducers.setdefault(name, reducer)
        if known != reducer and not _same_lambda(known, reducer):
            raise ValueError(f"Two schemas give the key {name!r} different reducers. Use one in both.")
        if (stamp := stamp_of(reducer)) is not None:
            self.stamps[name] = stamp
        cls = get_origin(bare) or bare
        cls = _CONCRETE.get(cls, cls)
        try:
            cls()
        except Exception:
            return  # Such a key takes its first write as it is.
        if not isinstance(cls, type) or not issubclass(cls, Unresolved):
            self.empties.setdefault(name, cls)

    def keys_of(self, cls: Any) -> tuple[str, ...]:
        """The stored keys that the schema `cls` declares."""
        fields = None if self.is_root else self._fields[id(cls)]
        return tuple(self.keys if fields is None else (name for name in fields if name in self.keys))

    def start(self, given: Container[str]) -> Values:
        """The state of a new thread. A reduced key starts as its default, unless it is among the `given`."""
        values = {name: make() for name, make in self.empties.items()}
        for name, make in self.defaults.items():
            if name in self.reducers and name not in given:
                values[name] = make()
        return values

    def reader(self, cls: Any, *, every_key: bool = False) -> Reader:
        """How state is shown to code that expects a `cls`. A dict may hold `every_key` of the graph."""
        if self.is_root:
            return _read_root
        build = builder_of(cls)
        keys = tuple(self.keys) if every_key and build is None else self.keys_of(cls)
        declared = self._fields[id(cls)] or self.computed
        computed = [(name, fn) for name, fn in self.computed.items() if name in declared]
        whole = len(keys) == len(self.keys)
        if whole and not computed:
            return (lambda values, _: values.copy()) if build is None else (lambda values, _: build(values))

        def read(values: Values, remaining: int) -> Any:
            state = values.copy() if whole else {key: values[key] for key in keys if key in values}
            for name, compute in computed:
                state[name] = compute(remaining)
            return state if build is None else build(state)

        return read


def builder_of(cls: Any) -> Callable[[Values], Any] | None:
    """How to make an instance of a schema from values, or `None` if a dict is its instance."""
    cls = cls if isinstance(cls, type) else get_origin(cls)
    if not isinstance(cls, type) or issubclass(cls, abc.Mapping) or not fields_of(cls):
        return None
    model: Any = cls
    if is_pydantic(cls) and any(f.validation_alias or f.alias for f in model.model_fields.values()):
        return lambda values: model.model_validate(dict(values), by_alias=True, by_name=True)
    return lambda values: model(**values)


def _read_root(values: Values, _: int) -> Any:
    state = values.get(ROOT)
    return state.copy() if type(state) is dict else state


def _same_lambda(*pair: Any) -> bool:
    # A lambda in a string annotation is made anew each time that the annotation is read.
    return all(getattr(fn, "__name__", "") == "<lambda>" for fn in pair) and operator.eq(
        *(fn.__code__.co_code for fn in pair)
    )
