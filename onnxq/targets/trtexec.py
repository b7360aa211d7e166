"""The flags that give `trtexec` a model's shapes."""

from collections.abc import Mapping, Sequence

from onnxq.storage.build_profile import BuildProfile


def profile_flags(profile: BuildProfile) -> list[str]:
    """The flags of a build. An input that sets a shape has its values where the others have their lengths."""
    inputs = profile.shapes | profile.values
    options = (("min", 0), ("opt", 1), ("max", 1)) if inputs else ()
    return [f"--{option}Shapes={shapes_spec({k: x[end] for k, x in inputs.items()})}" for option, end in options]


def shapes_spec(shapes: Mapping[str, Sequence[int]]) -> str:
    """Inputs and their shapes, as the value of one flag."""
    return ",".join(f"{spec_name(name)}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def spec_name(name: str) -> str:
    """An input's name as it stands before a colon."""
    return f"'{name}'" if ":" in name else name
