import os
from pathlib import Path

import torch

stand_ins = str(Path(__file__).with_name("stand_ins"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [stand_ins, os.environ.get("PYTHONPATH")]))
if torch.cuda.is_available():
    os.environ["RLHFUSE_TEST_ON_GPU"] = "1"
