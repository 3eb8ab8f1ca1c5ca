"""The public names' docstrings and keywords, and the page that is made from the docstrings."""

import inspect
import re

import numpy as np
import pytest

import faultlib as fl
from docs import generate_api as api

OBJECTS = api.get_public_objects()


def find_docstring_errors(value):
    """List what is missing or wrong in the docstring of a function or class."""
    sections = api.parse_sections(value)
    if api.is_result(value):
        return [] if "Attributes" in sections else ["no Attributes"]
    errors = find_parameter_errors(value)
    if inspect.isfunction(value):
        returns_nothing = inspect.signature(value).return_annotation in (None, "None")
        if not returns_nothing and not {"Returns", "Yields"} & set(sections):
            errors.append("no Returns")
    if ">>>" not in sections.get("Examples", ""):
        errors.append("no Examples")
    return errors


def find_parameter_errors(value):
    entries = api.parse_entries(api.parse_sections(value).get("Parameters", ""))
    described = {name for names, _, _ in entries for name in re.findall(r"\w+", names)}
    parameters = api.get_parameters(value)
    names = {parameter.name for parameter in parameters}
    errors = [f"{name} is not under Parameters" for name in sorted(names - described)]
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
        errors += [f"{name} is no parameter" for name in sorted(described - names)]
    return errors


def find_member_errors(cls):
    """A method may describe its parameters in a sentence, but a list of them must be right."""
    errors = []
    for name in api.get_members(cls):
        member = getattr(cls, name)
        if not inspect.getdoc(member):
            errors.append(f"{name}: no docstring")
        elif callable(member) and "Parameters" in api.parse_sections(member):
            errors += [f"{name}: {error}" for error in find_parameter_errors(member)]
    return errors


@pytest.mark.parametrize("name", OBJECTS)
def test_public_docstring_is_complete(name):
    value = OBJECTS[name]
    errors = find_docstring_errors(value)
    if inspect.isclass(value):
        errors += find_member_errors(value)
    assert errors == []


def test_docstring_check_detects_signature_mismatch():
    def scale_signal(x, *, gain=1.0) -> float:
        """Scale.

        Parameters
        ----------
        x, factor : float
        """

    assert find_docstring_errors(scale_signal) == [
        "gain is not under Parameters",
        "factor is no parameter",
        "no Returns",
        "no Examples",
    ]


def test_api_page_lists_every_public_name():
    headings = re.findall(r"(?m)^### fl\.(.*)", api.build_page())
    assert sorted(headings) == sorted(OBJECTS)
    assert {heading.partition(".")[0] for heading in headings} == set(fl.__all__)
    assert {f"plot.{name}" for name in fl.plot.__all__} <= set(headings)


def test_api_page_is_up_to_date():
    is_current = api.PAGE.read_text(encoding="utf-8") == api.build_page()
    assert is_current, "Run `make docs`."


RECORDING = fl.Recording(np.random.default_rng(0).standard_normal(4096), 12_000, label="normal")
DATASET = fl.Dataset(RECORDING)
# For each public callable with **keywords: its positional arguments, and keywords that it accepts,
# both its own and those that it passes on. No path exists, since keywords are validated first.
KEYWORD_CALLS = {
    "CyclicNet.pretrained": ([], ["channels"]),
    "evaluate": ([fl.SpectrumClassifier(), "weak-fault"], ["draws", "snr_db"]),
    "inspect": (["missing.csv"], ["channels", "rpm"]),
    "load": (["missing"], ["skip_unreadable", "rpm"]),
    "Papers": (["flywheel"], ["seeds", "steps"]),
    "plot.spectra": ([DATASET], ["seconds", "orders"]),
    "read": (["missing.csv"], ["channels", "rpm"]),
    "Review": ([fl.SpectrumClassifier(), DATASET.windows(), None], ["read_only", "similarity"]),
    "Spectrum.plot": ([fl.wsc(RECORDING)], ["lines"]),
    "survey": ([DATASET], ["model", "rpm"]),
    "write_manifest": (["missing"], ["folder"]),
    "WSCCNN.paper": ([], ["steps"]),
}


def find_callables_with_keywords():
    """Return the public functions, classes and methods that take ``**keywords``, by name."""
    callables = dict(OBJECTS)
    for name, value in OBJECTS.items():
        if inspect.isclass(value):
            callables |= {f"{name}.{key}": getattr(value, key) for key in api.get_members(value)}
    return {
        name: value
        for name, value in callables.items()
        if callable(value) and any(p.kind == p.VAR_KEYWORD for p in api.get_parameters(value))
    }


CALLABLES_WITH_KEYWORDS = find_callables_with_keywords()


@pytest.mark.parametrize("name", sorted({*CALLABLES_WITH_KEYWORDS, *KEYWORD_CALLS}))
def test_unknown_keyword_is_an_input_error_that_names_the_near_miss(name):
    assert name in KEYWORD_CALLS, "Add the new callable to KEYWORD_CALLS."
    arguments, keywords = KEYWORD_CALLS[name]
    required = {"folder": "missing"} if name == "Papers" else {}
    for keyword in keywords:
        misspelt = keyword[:-2] + keyword[-1] + keyword[-2]
        with pytest.raises(fl.InputError) as error:
            CALLABLES_WITH_KEYWORDS[name](*arguments, **required, **{misspelt: 1})
        unknown, *suggestions = re.findall(r"'(\w+)'", str(error.value))
        assert (unknown, suggestions[0]) == (misspelt, keyword)


def test_papers_refuses_a_setting_that_a_network_of_the_grid_lacks(tmp_path):
    papers = fl.Papers("flywheel", folder=tmp_path, wavelet="morlet")
    with pytest.raises(fl.InputError, match="'wavelet'"):
        papers.leakage()
