"""One FP32 pass over some samples, one at a time: no calibration can cost less.

usage: floor.py MODEL DATA.npz COUNT
"""

import sys

import numpy as np
import onnxruntime

if __name__ == "__main__":
    model, data, count = sys.argv[1:]
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    arrays = dict(np.load(data))
    for index in range(int(count)):
        session.run(None, {name: values[index : index + 1] for name, values in arrays.items()})
