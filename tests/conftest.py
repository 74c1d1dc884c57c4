import os

# Tests run side by side, and on tiny models a second thread only gets in the way.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch
from hypothesis import settings

import pretend_gpu
import tiny
from rlhfuse.model_config import FAMILIES
from rlhfuse_services.modeling.device import Device

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

GPUS = ["pretend", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


def _device(name, monkeypatch):
    if name == "pretend":
        pretend_gpu.install(monkeypatch)
    return Device(torch.device("cpu" if name == "pretend" else name))


@pytest.fixture(params=["cpu", *GPUS])
def device(request, monkeypatch):
    return _device(request.param, monkeypatch)


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    return _device(request.param, monkeypatch)


@pytest.fixture(scope="session")
def actor_path(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("actor"))


@pytest.fixture(scope="session", params=FAMILIES)
def family_path(request, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp(request.param), request.param)
