"""Write api.md, below its introduction, from the docstrings of the public names: ``make docs``."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import faultlib as fl

PAGE = Path(__file__).with_name("api.md")
MARKER = "<!-- `make docs` writes what follows from the docstrings. -->"
# The page's chapters, and the packages whose names each holds.
CHAPTERS = {
    "Data": ("core", "io", "datasets"),
    "Spectra and diagnosis": ("spectra", "diagnosis", "monitoring"),
    "Models": ("models",),
    "Relabeling": ("relabel",),
    "Scores and experiments": ("experiments",),
    "Figures, widgets and reports": ("views",),
}
# This comes first in its chapter, and so shows the methods that all models share.
RECOMMENDED_MODEL = "CyclicNet"
# The sections of a numpydoc docstring that list entries. The others are running text.
LIST_SECTIONS = ("Parameters", "Attributes", "Returns", "Yields", "Raises", "Warns", "See Also")
LINE_LENGTH = 100


def get_public_objects() -> dict[str, Any]:
    """Every public function and class, by its name after ``fl.``."""
    objects = {}
    for name in sorted(fl.__all__, key=str.lower):
        value = getattr(fl, name)
        if not inspect.ismodule(value):
            objects[name] = value
            continue
        for member in sorted(_list_public_names(value), key=str.lower):
            if member not in fl.__all__ or getattr(fl, member) is not getattr(value, member):
                objects[f"{name}.{member}"] = getattr(value, member)
    return objects


def _list_public_names(module: Any) -> list[str]:
    if hasattr(module, "__all__"):
        return [name for name in module.__all__ if callable(getattr(module, name))]
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]


def get_members(cls: type) -> dict[str, Any]:
    """A class's public methods and properties, without those of other libraries' base classes."""
    members = {}
    for base in cls.__mro__:
        if not base.__module__.startswith("faultlib"):
            continue
        for name in vars(base):
            member = inspect.getattr_static(cls, name)
            if isinstance(member, classmethod | staticmethod):
                member = member.__func__
            is_code = inspect.isfunction(member) or isinstance(member, property | cached_property)
            is_faultlib = getattr(member, "__module__", "faultlib").startswith("faultlib")
            if is_code and (is_faultlib or not inspect.isfunction(member)) and name[0] != "_":
                members[name] = member
    return members


def is_result(value: Any) -> bool:
    """Whether a class is one that the library returns, and that a user does not construct."""
    has_attributes_only = "Parameters" not in parse_sections(value)
    return inspect.isclass(value) and dataclasses.is_dataclass(value) and has_attributes_only


def get_parameters(value: Any) -> list[inspect.Parameter]:
    """Return the parameters that a user may pass."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [parameter for parameter in parameters if parameter.name not in ("self", "cls")]


def parse_sections(value: Any) -> dict[str, str]:
    """A docstring's sections by their titles. The text before the first has the title ""."""
    text, *titled = re.split(r"(?m)^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(value) or "")
    return {"": text} | dict(zip(titled[::2], titled[1::2], strict=True))


def parse_entries(section: str) -> Iterator[tuple[str, str, str]]:
    """The name, the type and the description of each entry in a section that is a list."""
    for entry in filter(None, re.split(r"\n(?=\S)", section.strip())):
        head, _, description = entry.partition("\n")
        name, _, type_name = head.partition(" : ")
        yield name.strip(), type_name.strip(), textwrap.dedent(description).strip()


def build_page() -> str:
    """The whole page, with the introduction that it has now."""
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    objects = get_public_objects()
    index, body = ["| Chapter | Names |", "|---|---|"], []
    documented_in: dict[Any, str] = {}
    for chapter, packages in CHAPTERS.items():
        names = [name for name in objects if objects[name].__module__.split(".")[1] in packages]
        names.sort(key=lambda name: name != RECOMMENDED_MODEL)
        index.append(f"| {chapter} | {', '.join(map(_format_link, names))} |")
        body.append(f"## {chapter}")
        for name in names:
            body += _format_entry(name, objects[name], documented_in)
    return introduction + "\n\n".join([MARKER, "\n".join(index), *body]) + "\n"


def _format_link(name: str) -> str:
    return f"[`{name}`](#{_format_anchor(name)})"


def _format_anchor(name: str) -> str:
    return "fl" + name.lower().replace(".", "") + _get_anchor_suffix(name)


def _get_anchor_suffix(name: str) -> str:
    """Of headings that differ only in case, as Survey and survey do, the second gets a number."""
    duplicates = [other for other in sorted(fl.__all__) if other.lower() == name.lower()]
    return "-1" if name in duplicates[1:] else ""


def _format_entry(name: str, value: Any, documented_in: dict[Any, str]) -> list[str]:
    """Return a name's paragraphs. A member of several classes is documented in the first."""
    paragraphs = [f"### fl.{name}"]
    if not is_result(value):
        paragraphs.append(_format_signature(f"fl.{name}", value))
    paragraphs += _format_docstring(value)
    if not inspect.isclass(value):
        return paragraphs

    shared: dict[str, list[str]] = {}
    properties, methods = [], []
    for member_name, member in get_members(value).items():
        if documented_in.setdefault(member, name) != name:
            shared.setdefault(documented_in[member], []).append(f"`{member_name}`")
        elif inspect.isfunction(member):
            methods += [f"#### {name}.{member_name}", _format_signature(member_name, member)]
            methods += _format_docstring(getattr(value, member_name))
        else:
            properties.append(_format_item(member_name, "", parse_sections(member)[""].strip()))
    if properties:
        paragraphs += ["**Properties**", "\n".join(properties)]
    for owner, names in shared.items():
        paragraphs.append(f"As in {_format_link(owner)}: {', '.join(names)}.")
    return paragraphs + methods


def _format_signature(name: str, value: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in get_parameters(value)
    ]
    call = f"{name}{inspect.Signature(parameters)}"
    lines = textwrap.fill(call, LINE_LENGTH, subsequent_indent="    ", break_on_hyphens=False)
    return f"```text\n{lines}\n```"


def _format_docstring(value: Any) -> list[str]:
    paragraphs = []
    for title, text in parse_sections(value).items():
        if title:
            paragraphs.append(f"**{title}**")
        if title in LIST_SECTIONS:
            # An example may follow a list without a heading of its own.
            entries, prompt, example = text.partition(">>>")
            paragraphs.append("\n".join(_format_item(*entry) for entry in parse_entries(entries)))
            text = prompt + example
        for paragraph in filter(None, text.strip().split("\n\n")):
            is_example = paragraph.startswith(">>>")
            paragraphs.append(
                _format_example(paragraph) if is_example else _convert_to_markdown(paragraph)
            )
    return paragraphs


def _format_example(code: str) -> str:
    """Under the shorter name pycon, ruff would reformat it to differ from its docstring."""
    return f"```python-console\n{code}\n```"


def _format_item(name: str, type_name: str, description: str) -> str:
    item = f"- `{name.replace('`', '')}`"
    if type_name:
        item += f" ({type_name})"
    if description:
        item += ": " + textwrap.indent(description, "  ").lstrip()
    return _convert_to_markdown(item)


def _convert_to_markdown(text: str) -> str:
    """reStructuredText's literals and citations, as Markdown writes them."""
    text = re.sub(r"(?m)^\.\. (\[\w+\])", r"- \1", text.replace("``", "`"))
    return re.sub(r"(\[\w+\])_(?!\w)", r"\1", text)


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
