"""Ships `configs/` inside the wheel as `fsdet_ext.configs`. All other metadata is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

configs = find_namespace_packages(include=["configs", "configs.*"], exclude=["*.__pycache__"])

setup(
    packages=find_packages(include=["fsdet_ext", "fsdet_ext.*"]) + [f"fsdet_ext.{name}" for name in configs],
    package_dir={"fsdet_ext": "fsdet_ext", "fsdet_ext.configs": "configs"},
    package_data={"fsdet_ext": ["py.typed", "visualization/report.html", "apis/detection/fit/*.safetensors"]},
)
