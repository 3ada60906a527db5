"""A program written against a release keeps working."""

import inspect

from tests import surface

UPDATE = "Run: python -m tests.surface"


def test_nothing_that_was_released_is_gone_or_changed():
    assert sorted(surface.recorded() - surface.facts()) == []
    assert [*surface.newly_required(surface.recorded(), surface.facts())] == []


def test_a_new_argument_without_a_default_counts_as_a_break():
    before = frozenset({"aiograph.f", "C.method"})
    added = {"f takes a", "C.method takes b at 1", "f takes c", "f does without c", "new takes d"}
    assert sorted(surface.newly_required(before, before | added)) == ["C.method takes b at 1", "f takes a"]


def test_so_does_a_required_flag_or_field():
    before = frozenset({"$ aiograph run", "POST /runs"})
    required = ["$ aiograph run takes --as", "POST /runs takes .as"]
    optional = {"POST /runs takes .new", "POST /runs does without .new", "POST /runs .new takes .inner"}
    assert sorted(surface.newly_required(before, before.union(required, optional))) == required


def test_the_record_reaches_beyond_the_exported_names():
    assert {
        "Command.PARENT",
        "Send.arg",
        "entrypoint.final takes save",
        "Drawing.draw_mermaid takes with_styles",
        "$ aiograph inspect --browser is also --no-browser",
        "$ aiograph serve --token is also $AIOGRAPH_TOKEN",
        "$ aiograph draw --format may be svg",
        "POST /runs .command takes .resume",
        "POST /runs .multitask_strategy may be rollback",
        "GET /inspector/",
    } <= surface.recorded()


def test_all_that_is_public_is_recorded_and_in_the_reference():
    assert sorted(surface.facts() - surface.recorded()) == [], UPDATE
    assert surface.REFERENCE.read_text(encoding="utf-8") == surface.reference(), UPDATE


def test_all_that_is_public_has_a_docstring():
    bare = {module.__name__ for module in surface.modules() if not module.__doc__}
    for value in surface.described():
        if not surface.summary(value):
            bare.add(value.__name__)
        for member, _ in surface.members(value) if inspect.isclass(value) else ():
            if not surface.member_summary(value, member):
                bare.add(f"{value.__name__}.{member}")
    assert sorted(bare) == []
