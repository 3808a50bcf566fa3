"""The public names, their docstrings and their index in docs/api.md agree."""

import inspect
import pkgutil
import re
from typing import TypeAliasType

import pytest

import cudrv
from tests.helpers import ROOT, run_python

INDEX = (ROOT / "docs/api.md").read_text(encoding="utf-8")
# The name and the link of each table row.
ENTRIES = re.findall(r"^\| `(cudrv\.[\w.]+)` \|.*\]\((.*)\) \|$", INDEX, re.MULTILINE)
NAMES = [name for name, _ in ENTRIES]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def has_docstring(value):
    """NamedTuple and dataclass generate a signature as the docstring of a class that has none."""
    docstring = value.__doc__ or ""
    return bool(docstring.strip()) and not docstring.startswith(f"{value.__name__}(")


@pytest.mark.parametrize("module", [cudrv, cudrv.reference], ids=lambda module: module.__name__)
def test_the_index_lists_each_public_name_once(module):
    indexed_names = [name.rpartition(".")[2] for name in NAMES if name.rpartition(".")[0] == module.__name__]
    assert sorted(indexed_names) == sorted(module.__all__)


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_has_a_docstring(name):
    value = pkgutil.resolve_name(name)
    # A `type` statement cannot have one.
    assert isinstance(value, TypeAliasType) or has_docstring(value)


@pytest.mark.parametrize("name", [name for name in NAMES if inspect.isclass(pkgutil.resolve_name(name))])
def test_public_methods_have_docstrings(name):
    members = inspect.getmembers(pkgutil.resolve_name(name), callable)
    methods = [
        method
        for method_name, method in members
        if not method_name.startswith("_") and (getattr(method, "__module__", None) or "").startswith("cudrv.")
    ]
    assert [method.__name__ for method in methods if not has_docstring(method)] == []


@pytest.mark.parametrize("link", sorted({link for _, link in ENTRIES}))
def test_a_link_resolves(link):
    file_name, _, anchor = link.partition("#")
    assert anchor in ["", *list_anchors(ROOT / "docs" / file_name)]


def test_every_name_is_available_after_a_bare_import():
    result = run_python(
        "-c", "\n".join(["import cudrv", *NAMES, "assert cudrv.timing.count_operand_sets(1 << 30) == 1"])
    )
    assert (result.returncode, result.stderr) == (0, "")
