"""Add what is new in the public interface to pins.txt: python -m tests.manual.pins

Each line of that file is a subject and its facts. Nothing here ever takes a fact out.
"""

import dataclasses
import inspect
import re
import tomllib
from pathlib import Path

import typer

from dnnkit import cli
from dnnkit.core.settings import Settings
from tests.manual.public import MODULES, ROOT, members, parameters

PINS = Path(__file__).with_name("pins.txt")
REQUIRED = " required"


def pinned():
    lines = (line.split(": ", 1) for line in PINS.read_text().splitlines())
    return {subject: facts.split("; ") for subject, facts in lines}


def present():
    facts = {f"{module}.{name}": list(of_member(each)) for module in MODULES for name, each in members(module)}
    return facts | dict(of_command("command dnnkit", typer.main.get_command(cli.app))) | of_surroundings()


def breaks(old, new):
    """What a program that was written for `old` would miss in `new`."""
    for subject, facts in old.items():
        if subject not in new:
            yield f"{subject} is gone"
            continue
        yield from (f"{subject} no longer has {fact}" for fact in facts if fact not in new[subject])
        added = (fact for fact in new[subject] if fact not in facts)
        yield from (f"{subject} now has {fact}" for fact in added if fact.endswith(REQUIRED))


def of_member(member):
    yield "class" if inspect.isclass(member) else "function"
    if inspect.isclass(member) and issubclass(member, Exception):
        yield from (f"is {base.__name__}" for base in member.__mro__[1:-2])
    for position, each in enumerate(parameters(member)):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield str(each)
        else:
            place = "" if each.kind == each.KEYWORD_ONLY else f"@{position}"
            yield each.name + place + (REQUIRED if each.default is each.empty else f"={each.default!r}")
    if inspect.isfunction(member) and (parts := getattr(member.__annotations__.get("return"), "_fields", ())):
        yield f"gives {', '.join(parts)}"


def of_command(name, command):
    facts, arguments = ["exists"], [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        spellings = [f"argument@{arguments.index(each)}"] if each in arguments else each.opts + each.secondary_opts
        facts += [spelling + (REQUIRED if each.required else f"={each.default}") for spelling in spellings]
    yield name, facts
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {word}", subcommand)


def of_surroundings():
    project, settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], dataclasses.fields(Settings)
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    variables = {f"DNNKIT_{each.name.upper()}" for each in settings} | set(re.findall(r'"(DNNKIT_\w+)"', source))
    return {
        "settings": [f"{each.name}={each.default}" for each in settings],
        "variables": sorted(variables),
        "extras": list(project["optional-dependencies"]),
        "compile backends": list(project["entry-points"]["torch_dynamo_backends"]),
    }


if __name__ == "__main__":
    old, new = pinned(), present()
    merged = {subject: dict.fromkeys(old.get(subject, []) + new.get(subject, [])) for subject in sorted(old | new)}
    PINS.write_text("".join(f"{subject}: {'; '.join(facts)}\n" for subject, facts in merged.items()))
