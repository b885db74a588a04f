"""The wheel's metadata."""

from importlib.metadata import metadata

from packaging.specifiers import SpecifierSet


def test_onnxruntime_exists_for_every_declared_python_version():
    declared, required = (SpecifierSet(metadata(name)["Requires-Python"]) for name in ("ortq", "onnxruntime"))
    versions = list(declared.filter(f"3.{minor}" for minor in range(8, 15)))
    assert versions and versions == list(required.filter(versions))
