"""The typed values that commands show, as text or as JSON.

Their field names are JSON output: add fields, but rename and retype none.
"""

import msgspec


def as_builtins(report: object) -> object:
    """A report as the lists, dictionaries and plain values of its JSON, with times as text."""
    return msgspec.to_builtins(report, enc_hook=str)
