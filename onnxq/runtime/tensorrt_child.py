"""The child process of `tensorrt.build`. It imports nothing of onnxq, so that it starts quickly."""

import json
import sys
from pathlib import Path
from typing import Any

REFUSED = 4
"""The exit status for a model that does not build. Python gives 1 for its own failures."""


def main() -> int:
    """Build the model that stdin names, write the kernel plan that the builder logs, and return the exit status."""
    import tensorrt_rtx as trt

    request = json.load(sys.stdin)
    plans = []

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if message.startswith("Layers:"):
                plans.append(message)
            elif "ERROR" in severity.name:
                print(message, file=sys.stderr)

    logger = Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(request["path"]):
        return REFUSED
    profile = _profile(builder, network, request)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, request["gpu"].upper()), 0)
    if builder.build_serialized_network(network, config) is None:
        return REFUSED
    Path(request["result"]).write_text("\n".join(plans), encoding="utf-8")
    return 0


def _profile(builder: Any, network: Any, request: dict[str, Any]) -> Any:
    """The optimization profile. The largest shapes are also the ones to optimize for."""
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor and tensor.name in request["values"]:
            least, most = request["values"][tensor.name]
            profile.set_shape_input(tensor.name, least, most, most)
        elif tensor.name in request["shapes"]:
            least, most = request["shapes"][tensor.name]
            profile.set_shape(tensor.name, least, most, most)
    return profile


if __name__ == "__main__":
    sys.exit(main())
