"""The flags that give `trtexec` a model's shapes."""

from collections.abc import Mapping, Sequence

from onnxq.storage.build_profile import BuildProfile

STRONGLY_TYPED = "--stronglyTyped"


def profile_flags(profile: BuildProfile) -> list[str]:
    """The flags of a build. An input that sets a shape has its values where the others have their lengths."""
    inputs = profile.shapes | profile.values
    if not inputs:
        return []
    least = shapes_spec({name: low for name, (low, _) in inputs.items()})
    greatest = shapes_spec({name: high for name, (_, high) in inputs.items()})
    return [f"--minShapes={least}", f"--optShapes={greatest}", f"--maxShapes={greatest}"]


def shapes_spec(shapes: Mapping[str, Sequence[int]]) -> str:
    """Inputs and their shapes, as the value of one flag."""
    return ",".join(f"{spec_name(name)}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def spec_name(name: str) -> str:
    """An input's name, quoted if it holds a colon, which trtexec would take for the end of the name."""
    return f"'{name}'" if ":" in name else name
