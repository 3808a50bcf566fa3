"""The examples in the docs run. A page's Python blocks are one program."""

import re

import pytest

from tests.helpers import ROOT, import_peer, run_python

PAGES = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))
}


@pytest.mark.gpu
@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page):
    if "import torch" in PAGES[page]:
        import_peer("torch")
    result = run_python("-c", PAGES[page])
    assert (result.returncode, result.stderr) == (0, "")
