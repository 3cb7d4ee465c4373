"""`help()` answers for every public name: it describes the parameters and the result, and has an example that runs."""

import dataclasses
import doctest
import inspect
import re
import tempfile

import pytest
from public_names import public


def documented():
    """Each public class, function, method and property by its name. An inherited one goes by the first that has it."""
    names = {}
    for title, thing, members in public():
        name = title.split("(")[0]
        names[thing] = name
        for heading, member in members:
            names.setdefault(getattr(member, "__func__", member), f"{name}.{heading.split('(')[0]}")
    return {name: thing for thing, name in names.items()}


THINGS = documented()
WITH_EXAMPLES = [name for name, thing in THINGS.items() if ">>>" in (inspect.getdoc(thing) or "")]


def sections(thing):
    _, *parts = re.split(r"\n\n(\w+)\n-{3,}\n", inspect.getdoc(thing))
    return dict(zip(parts[::2], parts[1::2], strict=True))


def described(section):
    """The heading of each entry that has an indented description under it."""
    return re.findall(r"^(\S.*)\n +\S", section, re.M)


def parameters(thing):
    if isinstance(thing, property) or (isinstance(thing, type) and issubclass(thing, Exception)):
        return {}
    found = inspect.signature(thing).parameters.items()
    return {"**" * (one.kind is one.VAR_KEYWORD) + name: one for name, one in found if name not in ("self", "cls")}


@pytest.mark.parametrize("name", THINGS)
def test_each_parameter_has_a_type_a_default_and_a_description(name):
    thing, types = THINGS[name], {}
    is_result = dataclasses.is_dataclass(thing)  # users read its fields, and do not make one
    section = "Attributes" if is_result else "Parameters"
    for heading in described(sections(thing).get(section, "")):
        names, _, kind = heading.partition(" : ")
        types |= dict.fromkeys(names.split(", "), kind)
    assert list(types) == list(parameters(thing))
    for key, parameter in parameters(thing).items():
        assert types[key] or parameter.kind is parameter.VAR_KEYWORD, f"{key} has no type"
        if parameter.default is not parameter.empty and not is_result and types[key] != "optional":
            ending = ", optional" if parameter.default is None else f", default={parameter.default!r}"
            assert types[key].replace('"', "'").endswith(ending), f"the type of {key} should end in {ending!r}"


@pytest.mark.parametrize("name", [name for name, thing in THINGS.items() if inspect.isroutine(thing)])
def test_a_result_is_described(name):
    thing = THINGS[name]
    has_result = inspect.signature(thing).return_annotation is not None
    assert bool(described(sections(thing).get("Returns", ""))) == has_result


@pytest.mark.parametrize(
    "name", [name for name in THINGS if "." not in name.removeprefix("metrics.") and name != "Added"]
)
def test_each_class_and_function_has_an_example(name):
    assert ">>> import streamhash as sh\n" in sections(THINGS[name]).get("Examples", "")


@pytest.mark.filterwarnings("error::streamhash.StreamhashWarning")
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_an_example_runs_on_its_own(name, tmp_path, monkeypatch):
    """It starts with no names and no files, and leaves none in the working folder."""
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    example, report = doctest.DocTestParser().get_doctest(inspect.getdoc(THINGS[name]), {}, name, None, 0), []
    assert not doctest.DocTestRunner(verbose=False).run(example, out=report.append).failed, "".join(report)
    assert not list(working.iterdir())
