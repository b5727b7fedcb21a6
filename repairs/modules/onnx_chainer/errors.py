"""The one error of an export. It imports without onnx."""


class ExportError(ValueError):
    """The model cannot be exported, or its file would compute something else."""
