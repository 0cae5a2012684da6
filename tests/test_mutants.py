"""The table in mutants.py still fits the code. Running it takes minutes, and is done by hand."""

import ast

from mutants import MUTANTS, ROOT


def test_each_mutant_has_one_place_and_a_test():
    for mutant in MUTANTS:
        source = (ROOT / "capc" / mutant.file).read_text()
        assert source.count(mutant.old) == 1, mutant.name
        ast.parse(source.replace(mutant.old, mutant.new))
        file, test = mutant.test.partition("[")[0].split("::")
        assert f"def {test}(" in (ROOT / "tests" / file).read_text(), mutant.name
