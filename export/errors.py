"""The one exception that callers need to catch."""


class SkdeployError(Exception):
    """A problem that the user can fix. The message says what is wrong, where, and what to do."""


class TraceError(SkdeployError, ValueError):
    """An operation was given shapes, types or attributes that it cannot take."""
