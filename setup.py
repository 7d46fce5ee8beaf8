"""The metadata is in setup.cfg. This only ships the papers' scripts, so that `metajax reproduce` needs no clone."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["metajax", "metajax.*"]), "metajax_papers"],
    package_dir={"metajax_papers": "experiments"},
)
