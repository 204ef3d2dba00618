"""Takes problems from a PyTorch model, and puts warpforge's winners back into it. See docs/forge-model.md."""


class Error(RuntimeError):
    """A problem, a run or a model that cannot be used as asked."""
