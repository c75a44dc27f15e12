"""The three ways in which work stops."""

from dbb_onnx.report.record import Verification


class InputError(ValueError):
    """A model, file or option cannot be used. The message is one sentence that names the cause."""


class VerificationError(Exception):
    """Two models that should compute the same do not, or a required check could not be made."""

    def __init__(self, message: str, verification: Verification | None = None) -> None:
        super().__init__(message)
        self.verification = verification


class Refusal(Exception):
    """A rewrite does not apply here. Raised inside passes, and never seen by callers."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


class Disputed(Refusal):
    """The ONNX specification and onnxruntime give different results here, so neither may be relied on."""
