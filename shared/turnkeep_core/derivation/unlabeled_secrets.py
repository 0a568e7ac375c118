"""Finds secrets that no label such as "my password is" introduces: by their form, or by the question they answer."""

import re
from collections.abc import Iterator

_MAX_ANSWER_LENGTH = 200  # a longer reply to a request for a secret is about something else
_MAX_REQUEST_LENGTH = 300  # the request is at the end of its message
_MAX_MEAN_RUN_LENGTH = 2.6  # about 1.9 in random text, and 3 or more in identifiers
_MIN_LOWERCASE_SHARE = 0.2
_MIN_SYMBOL_PASSWORD_RUNS = 5

# Both patterns start with a literal, so `re` can skip most positions with a prefix scan.
_USERINFO_PATTERN = re.compile(r":(?<=[\w/]:)(?<!mailto:)(?!//)(?P<password>[^\s:/\"'<>]{3,100})@(?=[a-zA-Z\d\[])")
_LOGIN_PAIR_PATTERN = re.compile(r"/ ?(?P<password>[!-.0-~]{3,64}[!#-&*+\w])(?![\w/@-]|\.\w)", re.ASCII)
_USERINFO_PREFIX_PATTERN = re.compile(r"(?P<scheme>://[\w.%+-]*)\Z|(?<![\w./-])[\w.%+-]+\Z", re.ASCII)
_ADDRESS_LABEL_PATTERN = re.compile(r"e?-?mail|to|from|b?cc|contact|sip|xmpp|npm|jsr|sha\d+|\d+", re.IGNORECASE)
_USERNAME_PREFIX_PATTERN = re.compile(
    r"""(?P<label>(?:\b(?:log\ ?in|logon|sign\ ?in|credentials|creds|user(?:name)?\ ?/\ ?pass\w*)\b|[账帐]号|登录)
            [^\n./。]{0,25}?)?
        (?<![\w./@:-])(?P<username>[\w.+@-]{2,64})(?P<space>\ ?)\Z
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_EMAIL_PATTERN = re.compile(r"[\w.+-]+@[\w.-]+\.[a-z]+")
_ACCOUNT_NAME_PATTERN = re.compile(rf"admin\w*|root|guest|user\d*|postgres|{_EMAIL_PATTERN.pattern}", re.IGNORECASE)
_PASSWORD_SHAPE_PATTERN = re.compile(r"(?=.*\d)(?=.*[a-z]{2}).{6,}|.*\w[!#$%&*]\w.*")

_TOKEN_PATTERN = re.compile(r"(?<![\w!@#$%^&*+/.-])[\w!@#$%^&*+-]{8,200}+(?![/(]|\.\w)", re.ASCII)
_DIGIT_PATTERN = re.compile("[0-9]")
_RUN_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[!@#$%^&*]")
_RANDOM_PART_PATTERN = re.compile(r"[a-zA-Z\d]{12,}")
_INNER_SYMBOL_PATTERN = re.compile(r"\w[!@#$%^&*]+\w")
_IDENTIFIER_LABEL_PATTERN = re.compile(
    r"""(?:\b(?:id|order|tracking|booking|invoice|ticket|ref(?:erence)?|serial|model|sku|coupon|promo|hash)
          (?:\ (?:number|no\.?|code))?(?:\ is)?
        | _id|[单编型列]号是?|[?&]\w+=
        )["']?[:：=\#\ "']{0,3}\Z
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)

# Every label of a secret and every request for one contains one of these, in some case.
_SECRET_CUES = ("pass", "pin", "cvv", "cvc", "otp", "key", "token", "code", "码", "密钥", "口令")
_SECRET_NOUN = r"""(?:pass(?:word|code|phrase)|pin|cv[vc]|otp|(?:api|secret|access|private|wi-?fi)\ (?:key|token)
    | (?:verification|security|access|recovery|backup|one-time|digit|2fa|sms|door|alarm|gate|login|unlock)\ code
    | code\ (?:that\ )?(?:we|i|you)\ (?:just\ )?(?:sent|texted|emailed|received))
    \b(?!\ (?:manager|policy|reset|hint|length|requirement|rule|field))"""
_SECRET_REQUEST_PATTERN = re.compile(
    rf"""\b(?:what(?:['’]s|\ is|\ was)|enter|provide|send|give|tell|share|type|confirm|read|paste|need|have|choose)
            \ (?:me\ |us\ )?(?:your|the|a\ new)\ (?:[\w'’-]+\ ){{0,3}}{_SECRET_NOUN}
      | \b(?:what|which)\ (?:new\ )?{_SECRET_NOUN}
      | (?:^|[.!?]\ )(?:and\ )?(?:your\ |the\ )?{_SECRET_NOUN}(?:,\ please)?[?:]
      | \bwhat(?:['’]s|\ is)\ (?:the|your)\ code\?
      | (?:输入|提供|告诉我|发|设置)[^，。！？\n]{{0,12}}(?:密码|口令|密钥|验证码|安全码|pin)
      | (?:密码|口令|密钥|验证码|安全码|pin\ ?码?)(?:是?(?:多少|什么|啥)|呢)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_ANSWER_TOKEN_PATTERN = re.compile(r"\d(?:[ -]?\d){2,}(?![!-+/-~])|[!-~]{3,}[!-+/->@-~]")
_NON_WORD_PATTERN = re.compile(r"[\d@#$%^&*_]|[a-z][A-Z]|!\w")
_BARE_ANSWER_PATTERN = re.compile(
    r"""(?:(?:sure|ok(?:ay)?|yes|yeah|好的?)[,.，]\ ?)?(?:(?:i\ think\ )?it(?:['’]s|\ is)\ |try\ |use\ |就?是)?
        (?P<answer>[a-z][a-z-]{3,}(?:\ [a-z]{3,}){0,5})[.!。]?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NON_ANSWER_PATTERN = re.compile(
    r"\b(?:yes|yeah|sure|okay|done|nope|not|never|none|nothing|forgot\w*|lost|wait|hold|moment|later|sorry|thanks?"
    r"|why|what|which|where|how|the|you|skip|cancel|stop|help|please|private|unknown|expired|wrong)\b",
    re.IGNORECASE,
)

type Span = tuple[int, int]


def may_name_secret(text: str) -> bool:
    """A prefilter, which is much faster than the patterns for labels and requests."""
    return any(map(text.casefold().__contains__, _SECRET_CUES))


def find_login_passwords(text: str) -> Iterator[Span]:
    """Yield the password of each `user:password@host` and `user / password`."""
    for match in _USERINFO_PATTERN.finditer(text):
        prefix = _USERINFO_PREFIX_PATTERN.search(_get_preceding_text(match))
        if prefix and (prefix["scheme"] or not _ADDRESS_LABEL_PATTERN.fullmatch(prefix[0])):
            yield match.span("password")
    for match in _LOGIN_PAIR_PATTERN.finditer(text):
        if _is_login_pair(match):
            yield match.span("password")


def find_random_tokens(text: str) -> Iterator[Span]:
    """Yield each token that mixes cases and digits too irregularly for a name, and is not labeled as an id."""
    if not _DIGIT_PATTERN.search(text):
        return
    for match in _TOKEN_PATTERN.finditer(text):
        if _is_random(match[0]):
            labels = (_get_preceding_text(match), match[0].partition("#")[0])
            if not any(map(_IDENTIFIER_LABEL_PATTERN.search, labels)):
                yield match.span()


def find_requested_secrets(previous_text: str, text: str) -> list[Span]:
    """Return the parts of `text` that may answer a request for a secret at the end of `previous_text`."""
    request = previous_text[-_MAX_REQUEST_LENGTH:]
    if len(text) > _MAX_ANSWER_LENGTH or not (may_name_secret(request) and _SECRET_REQUEST_PATTERN.search(request)):
        return []
    if (match := _BARE_ANSWER_PATTERN.fullmatch(text)) and not _NON_ANSWER_PATTERN.search(match["answer"]):
        return [match.span("answer")]
    return [match.span() for match in _ANSWER_TOKEN_PATTERN.finditer(text) if _NON_WORD_PATTERN.search(match[0])]


def _get_preceding_text(match: re.Match[str]) -> str:
    return match.string[max(match.start() - 100, 0) : match.start()]


def _is_login_pair(match: re.Match[str]) -> bool:
    """A slash also separates alternatives and paths, so two of the label, the username and the password must fit."""
    password = match["password"]
    if _EMAIL_PATTERN.fullmatch(password):
        return False
    has_password_shape = bool(_PASSWORD_SHAPE_PATTERN.fullmatch(password))
    if not (prefix := _USERNAME_PREFIX_PATTERN.search(_get_preceding_text(match))):
        return False
    is_account_name = bool(_ACCOUNT_NAME_PATTERN.fullmatch(prefix["username"]))
    if is_account_name or prefix["label"]:
        return has_password_shape or password.isdigit() or (is_account_name and bool(prefix["label"]))
    # Without either, the pair must be the whole message: "jsmith / hunter22", but not "llama3 / mistral7b".
    is_whole_text = match.string.strip(" .") == prefix[0] + match[0]
    return (
        is_whole_text and has_password_shape and bool(prefix["space"]) and prefix["username"].replace(".", "").isalpha()
    )


def _is_random(token: str) -> bool:
    if token.isalpha() or token.islower() or token.isupper() or not any(map(str.isdigit, token)):
        return False
    if _INNER_SYMBOL_PATTERN.search(token):
        return len(_RUN_PATTERN.findall(token)) >= _MIN_SYMBOL_PASSWORD_RUNS and any(map(str.islower, token))
    return any(
        len(part) / len(_RUN_PATTERN.findall(part)) <= _MAX_MEAN_RUN_LENGTH
        and sum(map(str.islower, part)) / len(part) >= _MIN_LOWERCASE_SHARE
        and not part.islower()
        for part in _RANDOM_PART_PATTERN.findall(token)
    )
