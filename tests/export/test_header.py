"""The C header compiles without warnings, as C99 and as C++."""

import os
import re
import subprocess

import pytest

import cudrv
from cudrv import cli
from cudrv.export.command import OPS
from tests.export.cases import CASES, export_case
from tests.helpers import ROOT
from tools.run_bundle import COMPILERS, SOURCE, make_bundle_flags, make_compile_command


@pytest.mark.parametrize("language", COMPILERS)
@pytest.mark.parametrize("name", CASES)
def test_the_header_compiles_with_warnings_as_errors(tmp_path, name, language):
    flags = make_bundle_flags(export_case(tmp_path, name))
    subprocess.run([*make_compile_command(language, SOURCE), *flags, "-c", "-o", os.devnull], check=True)


@pytest.mark.parametrize("language", COMPILERS)
def test_the_samples_and_an_empty_op_compile_together_with_the_documented_example(tmp_path, language):
    assert cli.main(["export", "--out", str(tmp_path)]) == 0
    assert cli.main(["export", "repeat_kv", "--out", str(tmp_path), "kv=float16:1x1x0x8", "num_heads=2"]) == 0
    ops = {
        re.sub(r"_\d$", "", step)
        for bundle_directory in tmp_path.iterdir()
        for step in cudrv.load_bundle(bundle_directory).steps
    }
    assert ops == OPS.keys() - {"dequantize_rows"} | {"pack_weight"}
    (example,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs/export.md").read_text(encoding="utf-8"), re.DOTALL)
    includes = "".join(
        f'#include "{bundle_directory.name}/{bundle_directory.name}.h"\n' for bundle_directory in tmp_path.iterdir()
    )
    (tmp_path / "all.c").write_text(includes + example)
    subprocess.run([*make_compile_command(language, tmp_path / "all.c"), "-c", "-o", os.devnull], check=True)
