"""The public functions, which `onnxq` exports. They check arguments, load files and call `pipeline`."""
