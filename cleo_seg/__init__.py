"""CLEO's plumbing, a file to a job. The method itself is cleo.py, methods.py, data.py, model.py and cleave.py."""

from pathlib import Path

__version__ = "0.2.0"

# A wheel holds those five files in this folder. A checkout holds them one folder up, where readers find them.
if not Path(__file__).with_name("methods.py").exists():
    __path__.append(str(Path(__file__).parents[1]))
