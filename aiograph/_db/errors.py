"""The failures of a database that callers tell apart."""

from aiograph.errors import StorageError


class UnavailableError(StorageError):
    """The database as a whole cannot be reached, so the parts of a failed batch are not tried one by one."""


class BrokenOffError(UnavailableError):
    """The transaction may succeed if tried again. If it broke off in its commit, it may have applied."""


class TooLongError(StorageError):
    """An id or a key is too long for an index. That is the caller's fault, not the database's."""


class MissingTableError(StorageError):
    """A table or a column that was there is gone, as after a restore from an older backup."""
