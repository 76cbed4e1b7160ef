import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_every_part_of_the_benchmark_runs_in_the_interpreter(tmp_path):
    output = tmp_path / "results.json"
    subprocess.run([sys.executable, SCRIPT, "--tiny", "--output-json", output], check=True)
    results = json.loads(output.read_text())
    assert [row["result"] for row in results["checks"]] == ["right", "right"]
    assert [row["kernel"] for row in results["attention"]] == ["triton", "mosaic", "cuDNN"] * 2
    assert [row["weights"] for row in results["matmuls"]] == ["bfloat16", "Q4_K"]
    timed = "limits", "attention", "matmuls", "sweep"
    assert all(row["GB/s"] > 0 for part in timed for row in results[part])
    assert results["engine"][0]["output tokens/s"] > 0
