"""Resuming a format-1 run, whose checkpoint kept its own state in place of Lightning's."""

import warnings
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer


class UpgradeCheckpoint(Callback):
    """Turns the checkpoint into Lightning's form as it is loaded. It must be the first callback."""

    def __init__(self) -> None:
        self._checkpoint: dict[str, Any] = {}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if "run" not in checkpoint:
            return
        self._checkpoint, run, step = checkpoint, checkpoint["run"], checkpoint["global_step"]
        loop = trainer.fit_loop.state_dict()  # Resume sets the counters of batches and epochs.
        steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        steps["total"] = {"ready": step, "completed": step}
        checkpoint["loops"] = {"fit_loop": loop}

        validated = run["curves"].get(next(iter(run["best_metrics"]), ""), [(-1, 0)])
        checkpoint["callbacks"] = {
            "BestWeights": {
                "tensors": run["best_weights"],
                "metrics": run["best_metrics"],
                "step": run["best_step"],
                "stale": run["stale"],
                "latest_step": validated[-1][0],
            },
            "Report": {key: run[key] for key in ("curves", "snapshots", "seconds", "cpu_seconds")},
        }
        if run["average"]:
            checkpoint["current_model_state"] = checkpoint["state_dict"]
            checkpoint["state_dict"] = run["average"]
            checkpoint["averaging_state"] = {"n_averaged": torch.tensor(step)}
            checkpoint["callbacks"]["WeightAveraging"] = {"latest_update_step": step}
        if run["scaler"]:
            checkpoint[type(trainer.precision_plugin).__qualname__] = run["scaler"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The optimizer now exists, and Lightning has yet to restore it."""
        checkpoint, self._checkpoint = self._checkpoint, {}
        if not checkpoint:
            return
        schedulers: list[Any] = trainer.lr_scheduler_configs
        with warnings.catch_warnings(action="ignore"):  # Stepping before the optimizer is meant.
            for config in schedulers:
                if config.interval == "step" and not config.reduce_on_plateau:
                    for _ in range(checkpoint["global_step"] // config.frequency):
                        config.scheduler.step()
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in schedulers]
        state = checkpoint["run"]["optimizer"] or {}
        checkpoint["optimizer_states"] = [{**trainer.optimizers[0].state_dict(), "state": state}]
