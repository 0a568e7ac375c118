"""Masks passwords, API keys and card numbers before derivation, independently of the model's behavior."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

from turnkeep_core.derivation.unlabeled_secrets import (
    Span,
    find_login_passwords,
    find_random_tokens,
    find_requested_secrets,
    may_name_secret,
)

MASK = "[secret]"

# In both patterns the lookbehind follows the first character, so `re` can skip most positions with a prefix scan.
_CARD_NUMBER_PATTERN = re.compile(
    r"[2-6](?<![\d.].)\d{3}(?:[ -]?\d{4}[ -]?\d{4}[ -]?\d{4}(?:[ -]?\d{3})?|[ -]?\d{6}[ -]?\d{5})(?!\d)"
)
_API_KEY_PATTERN = re.compile(
    r"(?:s(?<!\w.)k-|g(?<!\w.)(?:h[pousr]|ithub_pat)_|x(?<!\w.)ox[bap]-|A(?<!\w.)KIA)[\w-]{16,}", re.ASCII
)

_SECRET_LABELS = r"pass(?:word|code|phrase)|(?:api|secret|access|private)[\ _](?:key|token)"
# What follows "password is" may describe the password. It must be whole words, because "too$hort1" is a value.
_NON_SECRET_LOOKAHEAD = r"""(?!
    (?: not|too|still|wrong|incorrect|invalid|expired|required|being|the|an?|very|so
      | (?:(?:much|far)\ )?(?:worse|[a-z]+er|(?:more|less)\ [a-z]+)\ than
      | (?:stored|saved|kept|managed|written)\ (?:in|on|by|down)
    )(?![!-~]*?[a-z\d])
)"""
_PASSWORD_PATTERN = re.compile(
    rf"""
        (?P<label>
            (?<![a-z])(?:{_SECRET_LABELS})
            (?: (?:\ (?:for|to|of|at|on)(?:\ \S{{1,50}}){{1,3}}?)?\ is(?:\ now)?:?\ {_NON_SECRET_LOOKAHEAD}
              | "?\ ?[:=]\ ?
              | \ (?=\S{{0,30}}\d)
            )
          | (?<![a-z])(?:pin|cv[vc])(?:\ code|\ number|码)?(?:\ is|是)?[:：=\ ]{{0,2}}(?=\d{{3}})
          | (?:密码|密钥|口令|验证码|安全码)(?:就?是|为|改成了?|改为|设置?[成为]了?)?[:：=\ ]{{0,2}}
        )
        (?:"[^"\n]{{1,100}}"|[“「][^”」\n]{{1,100}}[”」]|[!-~]{{2,}}[!-+/-~])
      | (?<![!-~])[!-~]++(?=\ is\ my\ (?:\w+\ )?(?:{_SECRET_LABELS})\b|是我的?\w{{0,6}}密码)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_MAX_TRACKED_PASSWORDS = 20


def mask_secrets(text: str) -> str:
    return _mask_text(text, [])


def mask_secrets_across_texts(texts: list[str]) -> list[str]:
    """Mask the consecutive messages `texts`, including answers to a request for a secret, and repetitions of one."""
    candidates: list[str] = []
    masked_texts = []
    for previous_text, text in pairwise(["", *texts]):
        answer_spans = find_requested_secrets(previous_text, text)
        masked_texts.append(_mask_text(_mask_spans(text, answer_spans, candidates), candidates))
    # A short or alphabetic candidate may be a false positive, as in "my password is weak".
    passwords = (text for text in dict.fromkeys(candidates) if len(text) > 3 and not text.isalpha())
    for password in islice(passwords, _MAX_TRACKED_PASSWORDS):
        masked_texts = [text.replace(password, MASK) for text in masked_texts]
    return masked_texts


def _mask_text(text: str, passwords: list[str]) -> str:
    """Return the masked `text`, and append the passwords that it contained to `passwords`."""
    text = _CARD_NUMBER_PATTERN.sub(lambda match: MASK if _passes_luhn_check(match[0]) else match[0], text)
    text = _API_KEY_PATTERN.sub(MASK, text)
    for find_spans in (find_login_passwords, _find_labeled_passwords, find_random_tokens):
        text = _mask_spans(text, find_spans(text), passwords)
    return text


def _find_labeled_passwords(text: str) -> Iterator[Span]:
    if may_name_secret(text):
        for match in _PASSWORD_PATTERN.finditer(text):
            yield match.start() + len(match["label"] or ""), match.end()


def _mask_spans(text: str, spans: Iterable[Span], passwords: list[str]) -> str:
    parts, offset = [], 0
    for start, end in sorted(spans):
        if start >= offset:
            parts.append(text[offset:start])
            passwords.append(text[start:end].strip('"“”「」'))
        offset = max(offset, end)
    return MASK.join([*parts, text[offset:]])


def _passes_luhn_check(number: str) -> bool:
    digits = [int(character) for character in reversed(number) if character.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
