"""The errors, grouped by what the caller does next."""

import logging

logger = logging.getLogger("weightpulse")


class Error(Exception):
    """The base of every error that weightpulse raises."""

    def __str__(self) -> str:
        # Tensor names come from outside, and messages go to terminals.
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in super().__str__())


class InvalidArgument(Error, ValueError):
    """Fix the call."""


class NotFound(Error):
    """The file, stream or version does not exist."""


class BaseMismatch(Error):
    """These are not the weights that the patch starts from."""


class SchemaMismatch(Error):
    """Tensor names, dtypes, shapes or ties differ."""


class CorruptData(Error):
    """The bytes are damaged; fetch them again."""


class UnsupportedFormat(Error):
    """Another kind of file, or a newer format."""


class IoError(Error, OSError):
    """A local file could not be read or written."""


class StoreError(Error):
    """The store refused, or was unavailable past the deadline."""


class Conflict(Error):
    """Somebody else changed the stream or the target."""


class TrustError(Error):
    """A signature, secret or freshness check failed."""


class Cancelled(Error):
    """The call was asked to stop."""
