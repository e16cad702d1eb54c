"""`train --workers` and `training.workers`, on a local Ray with two CPUs and no GPU."""

import contextlib
import ipaddress

import psutil
import pytest
import torch

import archferry
from archferry import InputError
from archferry.core.run_folder import RunFolder

RESIDUAL = "Residual(width=4, stages=[1, 1, 1, 1], channels=[1, 1, 1, 1])"
EXACT = {"epochs": 2, "device": "cpu", "learning_rate": 0.02, "batch_size": 5}


@pytest.fixture(scope="module", autouse=True)
def local_ray():
    with archferry.local_ray(cpus=2, num_gpus=0, object_store_memory=10**8):
        yield


def test_ray_train_survives_a_killed_worker_on_loopback(mask_folder, tmp_path, caplog):
    data, listening, epochs = mask_folder(tmp_path / "data", count=8), [], []
    settings = EXACT | {"epochs": 5, "head_width": 8, "zoom": 1.5, "valid_fraction": 0.4}

    def on_step(row):
        epochs.append(row["epoch"])
        if row["epoch"] == 1:
            workers = []
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    sockets = [s for s in process.net_connections() if s.status == "LISTEN"]
                    listening.extend(each.laddr.ip.removeprefix("::ffff:") for each in sockets)
                    workers += [process] * ("RayTrainWorker" in " ".join(process.cmdline()))
            assert len(workers) == 2
            workers[0].kill()

    with caplog.at_level("INFO", "archferry"):
        shared = archferry.train(
            RESIDUAL, data, tmp_path / "2", workers=2, on_step=on_step, **settings
        )
    # In the workers' two passes, so that rounding has little to grow from in five steps.
    alone = archferry.train(RESIDUAL, data, tmp_path / "1", micro_batch_size=3, **settings)
    assert "A worker was lost" in caplog.text
    assert epochs == [1, 2, 3, 4, 5]
    assert listening and all(ipaddress.ip_address(ip).is_loopback for ip in listening)
    assert shared.epochs["valid_images"].tolist() == [3] * 5
    saved = (RunFolder(run.path).load_checkpoint()["trainer"] for run in (shared, alone))
    torch.testing.assert_close(*saved, rtol=0, atol=1e-5)
    assert shared.final["valid_miou"] == pytest.approx(alone.final["valid_miou"], abs=1e-4)
    longer = archferry.train(RESIDUAL, data, tmp_path / "2", **settings | {"epochs": 6})
    assert longer.rows[:5] == shared.rows


def test_a_search_gives_a_candidate_several_workers(npz):
    training = EXACT | {"norm": "group", "batch_size": 8}
    common = {"space": "residual-small", "searcher": "random", "budget": 1}
    alone, shared = (
        archferry.search(npz("stripes"), training=training | {"workers": workers}, **common).best
        for workers in (1, 2)
    )
    assert (shared.arch, shared.reward) == (alone.arch, pytest.approx(alone.reward))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"workers": 3}, "there is room for 2"), ({"workers": 2, "device": "cuda"}, "No node has")],
)
def test_workers_that_cannot_fit_are_refused(npz, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        archferry.train(RESIDUAL, npz("stripes"), tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
