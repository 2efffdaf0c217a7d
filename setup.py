"""Installed, these files are one package, so that `data` and `evaluate` shadow nobody's.

pghc.py becomes pghc/__init__.py, and `import data` becomes `from pghc import data`.
"""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

MODULES = [file.stem for file in Path().glob("*.py") if file.stem != "setup"]
OURS = "|".join({*MODULES, "plumbing"} - {"pghc"})


class InOnePackage(build_py):
    def build_module(self, module: str, module_file: str, package: str) -> None:
        text = Path(module_file).read_text("utf-8")
        text = re.sub(rf"(?m)^( *from )(?=({OURS})(\.\w+)? import )", r"\1pghc.", text)
        text = re.sub(rf"(?m)^(?=import ({OURS})$)", "from pghc ", text)
        target = Path(self.build_lib, "pghc", "__init__.py" if module == "pghc" else module_file)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, "utf-8")


setup(py_modules=MODULES, packages=["plumbing"], cmdclass={"build_py": InOnePackage})
