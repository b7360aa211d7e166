"""The child process of `tensorrt.build_failure`. It imports nothing of onnxq, so that it starts quickly."""

import json
import sys


def main() -> int:
    """Build the model that stdin names, and return the exit status."""
    import tensorrt_rtx as trt

    request = json.load(sys.stdin)
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(request["path"]):
        return 1
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor and tensor.name in request["values"]:
            profile.set_shape_input(tensor.name, *[request["values"][tensor.name]] * 3)
        elif tensor.name in request["shapes"]:
            least, most = request["shapes"][tensor.name]
            profile.set_shape(tensor.name, least, most, most)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    return int(builder.build_serialized_network(network, config) is None)


if __name__ == "__main__":
    sys.exit(main())
