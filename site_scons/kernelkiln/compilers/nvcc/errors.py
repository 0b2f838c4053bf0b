"""What nvcc prints when one of its steps finds an error, from what those steps printed when we ran them."""

from collections.abc import Sequence

from kernelkiln.compilers.nvcc.listing import NVCC_WARNING
from kernelkiln.model.outcome import StepOutput
from kernelkiln.model.task import Load


def in_nvccs_order(steps: Sequence[StepOutput], has_depfile: bool) -> list[StepOutput]:
    """The steps come as a graph has them: all preprocessors first, and the host's before the devices'.

    nvcc runs each preprocessor just before its front end. For a depfile, it runs them all first, and the host's last.
    """
    preprocessors = [step for step in steps if step.load == Load.PREPROCESSOR]
    others = [step for step in steps if step.load != Load.PREPROCESSOR]
    if has_depfile:
        return [*preprocessors[1:], *preprocessors[:1], *others]
    ordered = []
    for step in others:
        is_front_end = step.load in (Load.HOST_FRONT_END, Load.DEVICE_FRONT_END)
        ordered += [preprocessors.pop(0), step] if is_front_end else [step]
    return ordered


def replayed(steps: Sequence[StepOutput], has_depfile: bool) -> StepOutput | None:
    """The step at which nvcc stops, with all that is printed until then. None if one before it has not run."""
    text = "".join(NVCC_WARNING.findall(steps[0].text))
    for step in in_nvccs_order(steps, has_depfile):
        if step.status is None:
            return None
        text += NVCC_WARNING.sub("", step.text) if step is steps[0] else step.text
        if step.status:
            return step._replace(text=text)
    return None
