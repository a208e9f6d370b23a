"""A schema's regular expressions are JavaScript's, or often Python's. Both libraries here read Rust's dialect."""

import re

# The tokens of a pattern outside a class, and inside one.
_ESCAPE = r"\\[pPu]\{[^}]*\}|\\."
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_SET_ESCAPE = re.compile(r"\\[dDwWsSpP]")
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")

_OUTSIDE_CLASS = {"{": r"\{", "}": r"\}", "]": r"\]", r"\Z": "$", "[^]": r"[\s\S]", "[]": r"[^\s\S]"}
_INSIDE_CLASS = {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08"}


def respell(pattern: str) -> str:
    """The same pattern, without the liberties that JavaScript allows and Rust refuses or reads otherwise."""
    return "".join(map(_respell_token, _TOKEN.findall(pattern)))


def without_assertions(pattern: str) -> str:
    """Drops look-arounds and word boundaries, which a grammar lacks. All that matched before still matches."""
    kept = []
    depth = 0  # of the groups inside a look-around, itself included
    for token in _TOKEN.findall(pattern):
        if token in _LOOKAROUNDS or (depth and token == "("):
            depth += 1
        elif depth:
            depth -= token == ")"
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)


def literal(text: str) -> str:
    """A pattern for exactly this text."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _respell_token(token: str) -> str:
    if token in _OUTSIDE_CLASS:
        return _OUTSIDE_CLASS[token]
    if len(token) == 1 or not token.startswith("["):
        return _respell_escape(token)
    members = _CLASS_TOKEN.findall(token)
    spelled = ["["]
    for before, member, after in zip(members, members[1:], members[2:], strict=False):
        if member == "-" and (_SET_ESCAPE.match(before) or _SET_ESCAPE.match(after) or spelled[-1] == "-"):
            spelled.append(r"\-")  # no range can start or end at a set such as \w
        else:
            spelled.append(_INSIDE_CLASS.get(member) or _respell_escape(member))
    return "".join(spelled) + "]"


def _respell_escape(token: str) -> str:
    if token == r"\0":
        return r"\x00"
    is_needless = len(token) == 2 and token[0] == "\\" and (token[1] in "_<>" or not token[1].isascii())
    return token[1] if is_needless else token
