"""Trackers that start a service of their own."""

from harness import train_here

from dflash_ddp.reporting import metrics


def test_wandb_and_mlflow_go_on_with_the_same_run(small, tmp_path, monkeypatch):
    import mlflow

    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    store = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (settings | store).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(metrics, "CLOSE_WITHIN_S", 120)
    folder = train_here(tmp_path / "run", *small, "train.steps=2", "monitor.trackers=[wandb,mlflow]")
    train_here(folder, "train.steps=4")
    assert "failed" not in (folder / "train.log").read_text()
    # The file is named by the run alone; its folder gains a suffix when two starts fall in one second.
    records = [path.name for path in folder.glob("wandb/offline-run-*/*.wandb")]
    assert records == [f"run-{(folder / '.wandb_run').read_text()}.wandb"] * 2
    history = mlflow.MlflowClient().get_metric_history((folder / ".mlflow_run").read_text(), "loss")
    assert [metric.step for metric in history] == [1, 2, 3, 4]
