"""Contracts for import-linter that keep each package's insides to itself. pyproject.toml turns them on."""

import ast
from collections import defaultdict
from pathlib import Path

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output

SOURCE = Path(__file__).parents[1] / "src" / "tensoryard"
FOREIGN = {"_asdict", "_fields", "_replace", "_timeout"}  # Named tuples have these, and torch's options.


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__")


class Listing(Contract):
    def verdict(self, offences: list[str]) -> ContractCheck:
        return ContractCheck(kept=not offences, metadata={"offences": sorted(offences)})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for offence in check.metadata["offences"]:
            output.print_error(offence, bold=False)


class PrivateModules(Listing):
    """A module whose name starts with an underscore is imported only from within its own package."""

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        offences = []
        for module in graph.modules:
            package, _, name = module.rpartition(".")
            if package and is_private(name):
                for importer in graph.find_modules_that_directly_import(module):
                    if not f"{importer}.".startswith(f"{package}."):
                        offences.append(f"{importer} -> {module}")
        return self.verdict(offences)


class PrivateAttributes(Listing):
    """An underscore attribute that we define is used only in a package that defines it."""

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        defined_in, uses = defaultdict(set), []
        for path in SOURCE.rglob("*.py"):
            package = path.relative_to(SOURCE).parts[0]
            for node in ast.walk(ast.parse(path.read_text())):
                match node:
                    case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                        defined_in[name].add(package)
                    case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                        defined_in[name].add(package)
                    case ast.Attribute(attr=name) if is_private(name) and name not in FOREIGN:
                        uses.append((name, package, f"{path.relative_to(SOURCE)}:{node.lineno}"))
        return self.verdict(
            [
                f"{place} uses {name} of {', '.join(sorted(defined_in[name]))}"
                for name, package, place in uses
                if defined_in[name] and package not in defined_in[name]
            ]
        )
