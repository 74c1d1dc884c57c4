import os

# Tests run side by side, and on tiny models a second thread only gets in the way.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch
from hypothesis import settings

import tiny
from rlhfuse.model_config import FAMILIES
from rlhfuse_services.modeling.device import Device

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=NEEDS_GPU)])
def device(request):
    return Device(torch.device(request.param))


@pytest.fixture(scope="session")
def actor_path(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("actor"))


@pytest.fixture(scope="session", params=FAMILIES)
def family_path(request, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp(request.param), request.param)
