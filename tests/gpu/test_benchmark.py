import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_every_part_of_the_benchmark_runs_in_the_interpreter(tmp_path):
    output = tmp_path / "results.md"
    subprocess.run([sys.executable, SCRIPT, "--tiny", "--output", output], check=True)
    tables = dict(part.split("\n\n", 1) for part in output.read_text().split("## ")[1:])
    rows = {title: len(table.strip().splitlines()) - 2 for title, table in tables.items()}
    assert rows == {"Checks": 1, "Card": 1, "Kernels": 7, "Starts": 1, "Server": 3}
    assert "| norm | mosaic |" in tables["Checks"]
