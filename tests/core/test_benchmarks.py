import importlib
import pkgutil

import benchmarks


def test_every_benchmark_still_imports_and_each_kind_has_jobs():
    for module in pkgutil.iter_modules(benchmarks.__path__):
        importlib.import_module(f"benchmarks.{module.name}")
    for kind, listing in (("speed", "JOBS"), ("width", "CASES")):
        families = {family for family, _, _ in benchmarks.harness.chosen(kind, listing, [])}
        assert {"multilist", "epidemic", "register"} <= families
