"""``--multirun``: Hydra's sweeper and launcher, with one run for each job."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from scatterzoo.app import config
from scatterzoo.app.building import inherit_architecture
from scatterzoo.app.folder import RunFolder, new_folder
from scatterzoo.app.request import Request
from scatterzoo.app.terminal import say, tidy_warnings
from scatterzoo.app.training import train
from scatterzoo.core.errors import UserError


def sweep(request: Request) -> None:
    """Job ``n`` runs in the folder ``n`` under ``run_dir``."""
    if "slurm" in request.pairs().get("hydra/launcher", "") and not shutil.which("sbatch"):
        raise UserError("SLURM's sbatch is not on the PATH. Run this on the cluster's login node.")
    given = request.take("run_dir") or request.take("hydra.sweep.dir")
    overrides = config.hydra_overrides(request)
    root = Path(given).expanduser().absolute() if given else new_folder("sweep")
    if (root / "multirun.yaml").exists():
        raise UserError(f"{root} already holds a sweep. Choose another run_dir.")
    overrides.append(f"hydra.sweep.dir={config.literal(str(root))}")
    program = [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]
    job = partial(_job, program=program, chosen=list(request.pairs()))
    with config.hydra_session(overrides):
        hydra = GlobalHydra.instance().hydra
        assert hydra is not None
        hydra.multirun("config", job, overrides, with_log_configuration=False)


def _job(composed: DictConfig, program: list[str], chosen: list[str]) -> float | None:
    """Returns the best validation value, for sweepers that optimise."""
    hydra = HydraConfig.get()
    folder = RunFolder(Path(hydra.runtime.output_dir))
    settings = {**config.plain(composed, hydra.runtime.choices), "run_dir": str(folder.path)}
    inherit_architecture(settings, chosen)
    say(f"Job {hydra.job.num}: {' '.join(hydra.overrides.task)}")
    requeued = "SLURM_JOB_ID" in os.environ and folder.config.exists()
    if settings["trainer"]["devices"] == 1 or int(os.environ.get("SLURM_NTASKS", "1")) > 1:
        with tidy_warnings():  # A launcher may have started this process.
            metrics = train(settings, resume=requeued).metrics
    else:
        # Lightning starts the other ranks by repeating the command, which must be this job's alone.
        if not requeued:
            folder.check_unused()
            folder.write_config(settings)
        if subprocess.run([*program, "train", f"resume={folder.path}"], check=False).returncode:
            raise UserError(f"The job in {folder.path} failed, and the sweep ends here.")
        metrics = json.loads(folder.metrics.read_text("utf-8"))
    return metrics.get(settings["monitor"]["metric"])
