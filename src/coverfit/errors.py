"""The errors and the warning that coverfit raises."""


class CoverfitError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class TooFewRowsError(CoverfitError):
    """The promise needs more rows than were given."""


class ModelFileError(CoverfitError):
    """A model file is cut, altered, foreign or newer than this release."""


class InfeasibleError(CoverfitError):
    """No model that keeps the promise was found."""


class LostProcessError(CoverfitError):
    """Another process of a distributed fit has stopped."""


class CoverfitWarning(UserWarning):
    """The result is usable, but some rows got less than the full promise."""
