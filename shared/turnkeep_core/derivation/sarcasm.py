"""Recognizes sarcasm that its writer has marked. Unmarked sarcasm looks like any other statement."""

import re

_MAX_SUFFIX_LENGTH = 60

# These phrases reverse the sentence that they end or follow.
_REVERSAL = r"""(?<![\w/])/s(?![\w/]) | \(\ ?(?:not|sarcasm|sarcastic|ironic)\ ?\) | \#(?:not|sarcasm)\b
    | (?:(?<=[.!…—-])|(?<=[.!…—-]\ )|^)(?:not|as\ if)(?:[.!]|$) | \byeah,?\ right(?:[.!]|$) | \bsaid\ no\ ?(?:one|body)
    | \b(?:i(?:'m|\ am|\ was)\ being\ sarcastic|that\ was\ sarcasm)\b
    | 才怪 | (?<!说)反话 | 我在?说反话 | [\[（(]狗头 | (?<![是有一这那])个[鬼屁](?:[啊，。！!]|$)"""
# These phrases also accompany sincere complaints, so they reverse only praise.
_SCORN = r"""🙄 | 🙃 | 😒 | \b(?:oh,?\ (?:great|joy|wonderful)|lucky\ me|just\ what\ i\ needed|thanks\ for\ nothing)\b
    | \bi\ (?:just|do)\ love\ (?:it\ when|being|getting|waiting|sitting)\b | ["“*](?:love|enjoy|adore|喜欢|爱)["”*]
    | 呵呵 | (?:真是?|我可?)谢谢 | 谢谢您嘞"""
_FLAGS = re.VERBOSE | re.IGNORECASE | re.ASCII
_REVERSAL_PATTERN = re.compile(_REVERSAL, _FLAGS)
_SCORN_PATTERN = re.compile(_SCORN, _FLAGS)
_PRAISE_PATTERN = re.compile(r"\b(?:love|adore|enjoy|i (?:\w+ )?like|favou?rite)\b|(?<!不)(?:喜欢|爱)", re.I | re.A)


def is_sarcastic(text: str, start: int, end: int) -> bool:
    """Whether the sentence `text[start:end]` has a marker of sarcasm, or one follows it directly."""
    sentence = text[start:end]
    suffix = text[end : end + _MAX_SUFFIX_LENGTH].lstrip(" \n.!。！…")
    if _REVERSAL_PATTERN.search(sentence) or _REVERSAL_PATTERN.match(suffix):
        return True
    return bool(_PRAISE_PATTERN.search(sentence) and (_SCORN_PATTERN.search(sentence) or _SCORN_PATTERN.match(suffix)))
