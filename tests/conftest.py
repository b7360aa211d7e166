import os

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, settings

import onnxq  # noqa: F401  (it turns onnxruntime's telemetry off, before any test loads that)
from tests import nets

# Each core has a worker process, which inherits this. BLAS's spinning threads would only take time from the others.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with the small CNN as m.onnx and 32 samples as d.npy."""
    monkeypatch.chdir(tmp_path)
    onnx.save(nets.cnn(), "m.onnx")
    np.save("d.npy", nets.normal(32, 3, 8, 8))
    return tmp_path
