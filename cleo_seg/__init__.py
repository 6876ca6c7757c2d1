"""What is added to cleo.py, methods.py, data.py, model.py and cleave.py, which run the paper alone. Start at cli.py."""

from pathlib import Path

__version__ = "0.5.0"

# A wheel holds those five files in this folder. A checkout holds them one folder up, where readers find them.
if not Path(__file__).with_name("methods.py").exists():
    __path__.append(str(Path(__file__).parents[1]))
