"""The formats that are enforced. Any other is an annotation."""

from typing import NamedTuple

# llguidance's formats let through what parsers refuse: the year 0, any 29 February, leap seconds
# and long addresses. These patterns apply on top of the formats, so they check only that.
YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
USUAL_DAY = r"((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))"  # any but 29 February
MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
LEAP_YEAR = rf"(\d\d{MULTIPLE_OF_FOUR}|{MULTIPLE_OF_FOUR}00)"
DATE = f"({YEAR}-{USUAL_DAY}|{LEAP_YEAR}-02-29)"
TIME = r"\d\d:\d\d:[0-5]"
CORRECTIONS = {
    "date": f"^{DATE}",
    "date-time": f"^{DATE}.{TIME}",
    "time": f"^{TIME}",
    "email": "^[^@]{1,64}@",
}
NATIVE_FORMATS = {*CORRECTIONS, "duration", "hostname", "ipv4", "ipv6", "uuid", "uri"}

INTEGER_FORMATS = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}

HEX = "[0-9a-fA-F]"
MONTH_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
WHOLE_DATE = f"({YEAR}-{MONTH_DAY}|{LEAP_YEAR}-02-29)"
MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
LOCAL_TIME = rf"{MINUTE}:[0-5]\d(\.\d+)?"
ZONED_TIME = f"{LOCAL_TIME}(Z|[+-]{MINUTE})"
CLOCK_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
DURATION = rf"P(\d+W|\d+D({CLOCK_SPAN})?|{CLOCK_SPAN})"
LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
HOST = rf"{LABEL}(\.{LABEL})*"
EMAIL = rf"[\w+-]+(\.[\w+-]+)*@{LABEL}(\.{LABEL})+"
OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4 = rf"{OCTET}(\.{OCTET}){{3}}"
IPV4_PREFIX = r"(3[0-2]|[12]?\d)"
IPV6_PREFIX = r"(12[0-8]|1[01]\d|[1-9]?\d)"
HEXTET = f"{HEX}{{1,4}}"
URI_CHAR = rf"([\w.~!$&'()*+,;=@-]|%{HEX}{HEX})"
URI_REST = rf"(/({URI_CHAR}|:)*)*(\?({URI_CHAR}|[:/?])*)?(#({URI_CHAR}|[:/?])*)?"
SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
URI = rf"{SCHEME}(//{HOST}(:\d+)?|/?({URI_CHAR}|:)+|//(/({URI_CHAR}|:)+)){URI_REST}"
RELATIVE = rf"((//{HOST}|/?{URI_CHAR}+){URI_REST}|/?([?#]({URI_CHAR}|[:/?])*)?)"
POINTER = "(/([^/~]|~[01])*)*"
TEMPLATE = rf"([\w.~!$&()*+,;=@:/?#-]|%{HEX}{HEX}|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*"
# A regex without nested groups. No pattern can tell whether brackets balance.
REGEX_ATOM = r"([^\\^$*+?()\[\]{}|]|\\[dDwWsS.\\^$*+?()\[\]{}|/]|\[\^?(a-z|A-Z|0-9|[\w.@ ])+\])"
REGEX_COUNT = r"([*+?]|\{\d{1,2},?\}|\{[01],[1-9]\d?\})?"
REGEX_RUN = rf"({REGEX_ATOM}{REGEX_COUNT}|[|^$])*"
REGEX = rf"{REGEX_RUN}(\((\?:)?{REGEX_RUN}\){REGEX_COUNT}{REGEX_RUN})*"


def _hextets(least: int, most: int) -> str:
    if most == 0:
        return ""
    run = f"{HEXTET}(:{HEXTET}){{{max(least - 1, 0)},{most - 1}}}"
    return run if least else f"({run})?"


def _ipv6() -> str:
    shortened = [f"{_hextets(left, left)}::{_hextets(0, 7 - left)}" for left in range(8)]
    return "(" + "|".join([_hextets(8, 8), *shortened]) + ")"


def _ipv4_network() -> str:
    """An address and a prefix length, with no bit set after the prefix."""
    networks = [r"0\.0\.0\.0/0"]
    for length in range(1, 33):
        whole, bits = divmod(length - 1, 8)
        last = "|".join(map(str, range(0, 256, 2 ** (7 - bits)))) if bits < 7 else OCTET
        networks.append(rf"({OCTET}\.){{{whole}}}({last})(\.0){{{3 - whole}}}/{length}")
    return "(" + "|".join(networks) + ")"


def _ipv6_network() -> str:
    """A network whose prefix covers every group that is written."""
    networks = [f"::/{IPV6_PREFIX}", f"{_ipv6()}/128"]
    for groups in range(1, 8):
        lengths = "|".join(map(str, range(16 * groups, 129)))
        networks.append(f"{_hextets(groups, groups)}::/({lengths})")
    return "(" + "|".join(networks) + ")"


def _integers(low: int, high: int) -> str:
    """The numerals of a range around 0. Protobuf's JSON writes large integers as strings."""
    return f"0|{_counting_to(high)}" + (f"|-({_counting_to(-low)})" if low else "")


def _counting_to(last: int) -> str:
    digits = str(last)
    options = [digits, rf"[1-9]\d{{0,{len(digits) - 2}}}"]
    for index, digit in enumerate(map(int, digits)):  # the first digit that is lower than last's
        lowest = 0 if index else 1
        if digit > lowest:
            rest = len(digits) - index - 1
            options.append(rf"{digits[:index]}[{lowest}-{digit - 1}]\d{{{rest}}}")
    return "|".join(options)


def _uuid(version: str, variant: str) -> str:
    return f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


class Format(NamedTuple):
    """Two patterns that a format lies between."""

    narrow: str  # It matches only valid texts. llguidance's own format replaces it, but in keys.
    wide: str  # It matches every valid text, so its negation is safe.


def _format(narrow: str, wide: str = "") -> Format:
    return Format(f"^({narrow})$", wide)


IPV4_INTERFACE = f"{IPV4}(/{IPV4_PREFIX})?"
IPV6_INTERFACE = f"{_ipv6()}(/{IPV6_PREFIX})?"
LIKE_UUID = "^[0-9a-fA-F-]{36}$"
STRING_FORMATS = {
    "date": _format(WHOLE_DATE, r"^\d{4}-\d\d-\d\d$"),
    "time": _format(ZONED_TIME, r"^\d\d:\d\d:\d\d"),
    "date-time": _format(f"{WHOLE_DATE}T{ZONED_TIME}", r"^\d{4}-\d\d-\d\d[Tt ]"),
    "duration": _format(DURATION, r"^[+-]?P[\dT]"),
    "time-delta": _format(DURATION),
    "partial-time": _format(LOCAL_TIME),
    "email": _format(EMAIL, "@"),
    "idn-email": _format(EMAIL, "@"),
    "name-email": _format(f"[a-zA-Z]+( [a-zA-Z]+)* <{EMAIL}>|{EMAIL}", "@"),
    "hostname": _format(HOST, r"^[\w.-]+$"),
    "idn-hostname": _format(HOST, "^[^ /:@]+$"),
    "ipv4": _format(IPV4, r"^\d+\.\d+\.\d+\.\d+$"),
    "ipv6": _format(_ipv6(), "^[0-9a-fA-F]*:[0-9a-fA-F]*:"),
    "ipvanyaddress": _format(f"{IPV4}|{_ipv6()}"),
    "ipv4interface": _format(IPV4_INTERFACE),
    "ipv6interface": _format(IPV6_INTERFACE),
    "ipvanyinterface": _format(f"{IPV4_INTERFACE}|{IPV6_INTERFACE}"),
    "ipv4network": _format(_ipv4_network()),
    "ipv6network": _format(_ipv6_network()),
    "ipvanynetwork": _format(f"{_ipv4_network()}|{_ipv6_network()}"),
    "uuid": _format(_uuid(HEX, HEX), LIKE_UUID),
    **{f"uuid{version}": _format(_uuid(version, "[89abAB]"), LIKE_UUID) for version in "1345678"},
    "uri": _format(URI, f"^{SCHEME}"),
    "url": _format(URI, f"^{SCHEME}"),
    "iri": _format(URI, f"^{SCHEME}"),
    "uri-reference": _format(f"{URI}|{RELATIVE}", "^[^ ]*$"),
    "iri-reference": _format(f"{URI}|{RELATIVE}", "^[^ ]*$"),
    "uri-template": _format(TEMPLATE),
    "json-pointer": _format(POINTER, "^(/|$)"),
    "relative-json-pointer": _format(rf"(0|[1-9]\d*)(#|{POINTER})", r"^\d"),
    **{name: _format(_integers(*ends), r"^-?\d+$") for name, ends in INTEGER_FORMATS.items()},
    "regex": _format(REGEX),
    "byte": _format(_base64("[A-Za-z0-9+/]"), r"^[\w+/=\s-]*$"),
    "base64": _format(_base64("[A-Za-z0-9+/]"), r"^[\w+/=\s-]*$"),
    "base64url": _format(_base64(r"[\w-]") + r"|([\w-]{4})*[\w-]{2,3}", r"^[\w=-]*$"),
}
