"""The tasks that a model can be scored on with no labels, and choosing among them."""

from onnxq.errors import Error
from onnxq.evaluation.tasks.base import Evidence, Task
from onnxq.evaluation.tasks.classify import Classify
from onnxq.evaluation.tasks.ctc import Ctc
from onnxq.evaluation.tasks.detect import Detect
from onnxq.evaluation.tasks.embed import Embed
from onnxq.evaluation.tasks.generate import Generate
from onnxq.evaluation.tasks.language import Language
from onnxq.evaluation.tasks.rank import Rank
from onnxq.evaluation.tasks.segment import Segment
from onnxq.evaluation.tasks.span import Span

TASKS: tuple[type[Task], ...] = (Detect, Language, Span, Ctc, Segment, Classify, Rank, Embed, Generate)
"""`auto` takes the first that is certain."""
_MOST_LISTED_OUTPUTS = 8


def choose_task(wish: str, evidence: Evidence, has_labels: bool) -> Task | str:
    """The task that the user named or that `auto` is sure of. Otherwise, why the raw outputs are judged."""
    if wish == "raw":
        return ""
    if wish != "auto":
        return _named_task(next(kind for kind in TASKS if kind.name == wish), evidence)
    tasks = [kind.fitted(evidence) for kind in TASKS]
    fitting = [task for task in tasks if task is not None]
    for task in fitting:
        if task.is_certain(evidence) or (has_labels and isinstance(task, Classify)):
            return task.missing_library() or task
    # Any matrix fits the task `language`, so that is suggested only for a model that takes tokens.
    suggested = [task for task in fitting if not isinstance(task, Language) or task.ids]
    names = " or ".join(task.name for task in suggested)
    options = f"--task {names}, or --metric" if names else "--metric"
    return f"it is not certain what they mean. For a score on your task, give {options}"


def _named_task(kind: type[Task], evidence: Evidence) -> Task:
    task = kind.fitted(evidence)
    if task is None:
        shapes = [f"{name!r} {values.dtype} {list(values.shape)}" for name, values in evidence.outputs.items()]
        found = ", ".join(shapes[:_MOST_LISTED_OUTPUTS])
        if len(shapes) > _MOST_LISTED_OUTPUTS:
            found += f" and {len(shapes) - _MOST_LISTED_OUTPUTS} more"
        raise Error(
            f"--task {kind.name}: got the outputs {found}, expected {kind.layouts}. "
            "Choose another task, or give --task raw or a --metric"
        )
    if (missing := task.missing_library()) is not None:
        raise Error(f"--task {kind.name}: {missing}")
    return task
