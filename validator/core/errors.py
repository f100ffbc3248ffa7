"""Failures that users can cause or meet. Each message names the cause and the fix, so none needs a traceback."""

from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    FAULTY = 1
    USAGE = 2
    UNDECIDED = 3
    BUG = 4


class ValidatorError(Exception):
    exit_code = ExitCode.UNDECIDED


class UsageError(ValidatorError):
    """A flag, a variable or a file that the user gave cannot be used."""

    exit_code = ExitCode.USAGE


class SampleError(ValidatorError):
    """Samples cannot be read or made, or do not fit the model."""


class InferenceError(ValidatorError):
    """A runner refused a request or failed to answer it."""


class Unloaded(InferenceError):
    """The model went away."""


class Unsafe(InferenceError):
    """A probe cannot be sent, or cannot be made to run as sent, beside the model's clients. The message says why."""


class Crowded(Unsafe):
    """The model's queue has no room to spare just now."""


class ReferenceUnusable(ValidatorError):
    """The reference is missing, corrupt or for another model."""


class BaselineUnusable(ReferenceUnusable):
    """It cannot be read, or is for other tensors. Someone relies on it, so no check passes."""


class BucketError(ReferenceUnusable):
    """A bucket cannot be read, or its files cannot be kept here. It may hold a reference, so no check passes."""


class BucketOutage(BucketError):
    """Its last listing failed, so what we know of it may not be what Triton sees."""


class TritonError(ValidatorError):
    """Triton answered with an error. `code` is the gRPC status name and `detail` Triton's own words."""

    def __init__(self, message: str, code: str = "UNKNOWN", detail: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.detail = detail or message


class NotServed(TritonError):
    """The model, or that version of it, is unknown or not ready."""


class NotExplicit(TritonError):
    """Triton takes no load or unload calls: its control mode is poll or none."""


class UnreadableFolder(TritonError):
    """Triton could not read a model's folder for a load. Only its log says why."""


class Restricted(TritonError):
    """The call lacks the header of a restricted protocol."""


class QueueTimeout(TritonError):
    """The request waited longer than the model's queue policy allows."""


class TritonUnreachable(TritonError):
    """Triton did not answer at all."""


class TritonTimeout(TritonUnreachable):
    """Our deadline passed. Triton may still be up, and may still carry out the call."""


class NoListener(TritonUnreachable):
    """The connection was refused, so no Triton runs there."""


class Refused(ValidatorError):
    """The change would be unsafe, so it was not made."""

    exit_code = ExitCode.FAULTY


class Rejected(Refused):
    """A change cannot stand, and is undone."""


class OtherEngine(Rejected):
    def __init__(self, model: str) -> None:
        super().__init__(
            f"Triton serves another engine as {model} than the one on disk, and any load of ours would swap them. "
            "If the plan was replaced, have Triton load it; if the engine came through the API, lower its limit there"
        )
        self.model = model


class StorageError(ValidatorError):
    """The state or a config cannot be read or written. Every file is still whole."""


class StateBusy(StorageError):
    """Another process is making a change."""
