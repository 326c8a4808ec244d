"""Making a message fit to be shown, logged or sent: it drives no terminal, and quotes no secret."""

import os
import re
from collections.abc import Iterable

# The names of the environment variables that a job's settings set or read, between spaces.
PRIVATE_VARIABLE = "MASKWRIGHT_PRIVATE"

# A password may hold a slash. An image's digest also follows an @, and so may a path after a port, which no bucket has.
_PORT = r"(?<!s3://)(?<!gs://)[^/\s:@]{1,256}:\d{1,5}/"
PASSWORD_IN_URL = re.compile(rf"(?<=://)(?!{_PORT})" r"[^/\s:@]{0,256}:\S{0,2048}@(?!sha256:)")
_USER_IN_URL = re.compile(r"(?<=://)[^/\s:@]{1,2048}@(?!sha256:)")
_QUERY_IN_URL = re.compile(r"(https?://[^\s?]{1,2048}\?)[^\s'\"`]*[^\s'\"`.,)]")
# What follows any other key than these two in a path on the hub is most likely a token.
TOKEN_IN_HUB_PATH = re.compile(r"(hf://[^'\"`\n]{1,2048}?[?&](?!config=|split=)[\w-]{1,64}=)[^\s'\"`]*")
SHORTEST_SECRET = 8  # Shorter values, such as `1` and `WARN`, are in any text by chance.


def printable(text: str) -> str:
    """Returns users' text with its control characters spelled out, so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def for_display(message: str) -> str:
    """Returns the message as anyone may see it: printable, and without the login or the signature of any URL."""
    for login in (PASSWORD_IN_URL, _USER_IN_URL):
        message = login.sub("…@", message)
    for query in (_QUERY_IN_URL, TOKEN_IN_HUB_PATH):
        message = query.sub(r"\1…", message)
    return printable(message)


def without_secrets(text: str, variables: Iterable[str] = ()) -> str:
    """Returns another program's output, with `${NAME}` for the value of each private variable and of `variables`."""
    private = os.environ.get(PRIVATE_VARIABLE, "").split()
    names = {os.environ[name]: name for name in private if len(os.environ.get(name, "")) >= SHORTEST_SECRET}
    names |= {os.environ[name]: name for name in variables if os.environ.get(name)}
    for value in sorted(names, key=len, reverse=True):
        text = text.replace(value, f"${{{names[value]}}}")
    return for_display(text)
