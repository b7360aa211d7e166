"""The child process that builds an engine through Polygraphy. It imports nothing of onnxq."""

import json
import sys
from pathlib import Path

REFUSED = 4  # as in tensorrt_child.py


def main() -> int:
    """Build the model that stdin names, write the engine, and return the exit status."""
    from polygraphy.backend.trt import CreateConfig, Profile, engine_bytes_from_network, network_from_onnx_path
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    request = json.load(sys.stdin)
    G_LOGGER.module_severity = G_LOGGER.ERROR
    G_LOGGER.colors = False
    G_LOGGER.letter = False
    profile = Profile()
    for name, (least, most) in request["ranges"].items():
        profile.add(name, least, most, most)
    precisions = {} if request["strongly_typed"] else {"int8": True, "fp16": True}
    try:
        network = network_from_onnx_path(request["path"], strongly_typed=request["strongly_typed"])
        engine = engine_bytes_from_network(network, CreateConfig(profiles=[profile], **precisions))
    except PolygraphyException:
        return REFUSED
    Path(request["result"]).write_bytes(engine)
    return 0


if __name__ == "__main__":
    sys.exit(main())
