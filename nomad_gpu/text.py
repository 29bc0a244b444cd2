"""Small conversions between values and the text that people read and write."""

import re
import time
from collections.abc import Iterable

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_END_OF_9999 = 253402300799  # a time from another machine can be any number
_SCHEME = re.compile(r"\w+://")


def printable(text: str) -> str:
    """Escape control characters, so that text cannot steer a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def cut_short(text: str, most: int = 200) -> str:
    """The text, or its start and `...` if it has more characters than that."""
    return text if len(text) <= most else f"{text[: most - 3]}..."


def is_unicode(text: str) -> bool:
    """Whether it can be written as UTF-8. Arguments, variables and JSON can hold what cannot."""
    return not _SURROGATE.search(text)


def hide_password(url: str) -> str:
    """The URL with `***` for its password. It need not be a valid one."""
    scheme = match[0] if (match := _SCHEME.match(url)) else ""
    login, _, host = url.removeprefix(scheme).rpartition("@")
    user, colon, _ = login.partition(":")
    return f"{scheme}{user}:***@{host}" if colon else url


def quoted_output(output: bytes) -> str:
    """What a program printed, in quotes, on one line and cut short; or nothing."""
    text = " ".join(output.decode(errors="replace").split())
    return f'"{printable(text[:400])}"' if text else ""


def parse_duration(text: str) -> float:
    """Seconds in a duration as Go writes them, such as `1m30s`. Raises ValueError."""
    text = text.strip().removeprefix("+")
    if text == "0":
        return 0.0
    if not text or len(text) > 40 or _DURATION_PART.sub("", text):
        raise ValueError(text)
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def parse_mebibytes(text: str) -> int:
    """Whole MiB in a size such as `1GiB` or `500 MB`. Raises ValueError."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([MG])(iB?|B)", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(text)
    base = 1000 if match[3].upper() == "B" else 1024
    power = 2 if match[2].upper() == "M" else 3
    return int(float(match[1]) * base**power) // 1024**2


def size(mib: int) -> str:
    return f"{mib}MiB" if mib % 1024 else f"{mib // 1024}GiB"


def gib(mib: float) -> str:
    """An amount of memory for people to read, such as `18.6 GiB`."""
    return f"{round(mib / 1024, 1):g} GiB"


def cards(amount: float) -> str:
    """A number of cards, such as `2` or `0.43`."""
    return f"{round(amount, 2):g}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing."""
    import difflib  # late, since the plugin and its child rarely need it

    close = difflib.get_close_matches(word, list(choices), n=1)
    return f' (did you mean "{close[0]}"?)' if close else ""


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def age(seconds: float) -> str:
    """A span of time in its largest unit, such as `3h`."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{int(seconds // length)}{unit}"
    return f"{max(int(seconds), 0)}s"


def span(seconds: float) -> str:
    """A span of time in its two largest units, such as `3h20m`."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    parts = list(zip((*divmod(hours, 24), minute, second), "dhms", strict=True))
    while len(parts) > 1 and not parts[0][0]:
        parts.pop(0)
    return "".join(f"{count}{unit}" for count, unit in parts[:2] if count) or "0s"


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(min(max(seconds, 0), _END_OF_9999)))


class Timestamp(float):
    """A time on the wall clock, which text and JSON both show as `timestamp` does."""

    def __str__(self) -> str:
        return timestamp(self)


def short_model(name: str) -> str:
    """A card's model without its brand."""
    return re.sub("^(NVIDIA|Tesla) ", "", name)
