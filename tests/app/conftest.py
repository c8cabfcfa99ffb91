"""The application is tested on the example's model, which trains in milliseconds."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "own_model"


@pytest.fixture(scope="session")
def example():
    """The example's module, with its kinds defined."""
    spec = importlib.util.spec_from_file_location("baskets", EXAMPLE / "baskets.py")
    module = sys.modules["baskets"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def baskets(example):
    """Arguments for a short run with noise: 13 batches an epoch, 101 test examples."""
    return (
        f"--config-dir={EXAMPLE / 'configs'}",
        "experiment=baskets",
        "model.dropout=0.1",
        "data.examples=101",
        "data.batch_size=8",
        "data.eval_batch_size=16",
        "trainer.accelerator=cpu",
        "trainer.max_steps=30",
        "trainer.val_check_interval=10",
    )


@pytest.fixture(scope="session")
def trained(train, baskets):
    return train(*baskets)


@pytest.fixture(autouse=True)
def _no_report_figures(request, monkeypatch):
    """Drawing takes most of a short run's time, so only the report's own tests do it."""
    if "report" not in request.node.name:
        monkeypatch.setattr("scatterzoo.app.report._png", lambda figure: "")


@pytest.fixture
def python(tmp_path):
    """Starts Python in a scratch folder, on one thread and without a GPU."""
    processes = []
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }

    class Process(subprocess.Popen):
        def finish(self):
            output, _ = self.communicate(timeout=900)
            assert self.returncode == 0, output
            return output

    def start(*arguments, **variables):
        words = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(Process(words, cwd=tmp_path, env=environment | variables, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()
