"""Runs the example notebook's cells in the current folder. The argument is JSON: config keys to add to its own."""

import json
import sys
from pathlib import Path

NOTEBOOK = Path(__file__).parents[1] / "examples/notebook.ipynb"


def run(**settings):
    """Returns the notebook's variables. `settings` join its own."""
    variables = {}
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), variables)
            variables["SETTINGS"] |= settings
    return variables


if __name__ == "__main__":
    print(run(**json.loads(sys.argv[1]))["verdicts"].to_json(orient="records"))
