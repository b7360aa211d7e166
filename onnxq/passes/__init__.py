"""The stages between a float model and a quantized one.

    prepare → plan → collect → solve → emit → half → barriers

`prepare` brings any export into one form. `plan` decides what is quantized, `collect` measures those tensors on
samples, and `solve` turns the measurements into scales. Only `emit` writes Q/DQ nodes. `half` converts the remaining
ops to FP16, and `barriers` stops onnxruntime from fusing the result wrongly.
"""
