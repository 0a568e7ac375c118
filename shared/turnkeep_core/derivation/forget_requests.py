"""Recognizes a request to forget. A false positive can erase a memory, so a model's label alone is not enough."""

import re

from turnkeep_core.derivation.rules.own_text import strip_fillers
from turnkeep_core.derivation.rules.statements import find_statements

_FORGET_VERB_PATTERN = re.compile(
    r"""\b(?:forget|delete|erase|remove|wipe|clear|discard|drop|purge|scrap|unlearn|get\ rid\ of)\b
      | (?:n['’]t|\bnot|\bnever|\bstop|\bno\ longer)\ (?:\w+\ ){0,3}(?:remember|keep|stor|sav|track|record|retain)
      | \b(?:olvid|borr[ae]|elimin|oubli|supprim|effac|vergiss|vergess|lösch|esque[cç]|apag|dimentic|cancell)
      | 忘|删|刪|清[除空掉]|[抹去擦]掉|移除|[别別不][要用必]?再?(?:[记記]|保[存留])
      | 消して|削除|잊어|삭제|지워|забуд|удали
    """,
    re.VERBOSE | re.IGNORECASE,
)
# These phrases contain a forget verb, but are reminders, confessions or tasks.
_NON_REQUEST_PATTERN = re.compile(
    r"""(?:n['’]t|\bdont|\bnot|\bnever)\ (?:ever\ |you\ |let\ me\ )?(?:forget|delete|erase|remove)\b
      | \b(?:i|we)\ (?:always\ |often\ |sometimes\ |usually\ |tend\ to\ )?
        (?:forget|(?:can|do|could)(?:n?['’]t|\ ?not)\ remember)\b
      | (?:[别別]|不要|不能|不许|不会)(?:把.{1,20}?)?[忘删刪]
      | 我(?:[总老]是?|经常|又|都|给|已经|差点)?(?:忘[了记記]|不记得)
      | 忘[了记](?:说|告诉|[跟和]你)|[难健]忘
      | \b(?:delete|remove|drop|clear)\b(?=.{1,60}\b(?:in|from)\ (?:this|these|the\ following)\ (?!chat|conversation))
    """,
    re.VERBOSE | re.IGNORECASE,
)
_EVERYTHING_REQUEST_PATTERN = re.compile(
    r"""(?:(?:can|could|will|would)\ you\ (?:please\ )?|you\ can\ |i(?:'d\ like|\ want|\ need)\ you\ to\ )?
        (?:forget|delete|erase|wipe)\ (?:everything|all|what)(?:\ that)?
        (?:\ (?:you|i)(?:'ve|\ have)?\ \w+(?:\ you)?)?\ about\ (?:me|myself)(?:\ from\ your\ memory)?
      | 你?(?:帮我)?(?:忘[掉记]|删[除掉]|清除)(?:(?:关于|有关)?我的(?:一切|所有|全部)|(?:一切|所有)(?:关于|有关)我的)
        的?(?:事情?|信息|记忆)?
      | 把(?:关于|有关)?我的(?:一切|所有|全部)的?(?:事情?|信息|记忆)?[全都]{0,2}忘[掉了记]了?
    """,
    re.VERBOSE | re.IGNORECASE,
)


def may_be_forget_request(sentence: str) -> bool:
    """Whether `sentence` has a verb that can ask to forget. Use it to confirm a model's label."""
    has_verb = _FORGET_VERB_PATTERN.search(sentence)  # most text has none, and needs no substitution
    return bool(has_verb and _FORGET_VERB_PATTERN.search(_NON_REQUEST_PATTERN.sub(" ", sentence)))


def is_request_to_forget_everything(request: str) -> bool:
    """A bare "forget everything" does not count, because it usually refers to the current task."""
    return bool(_EVERYTHING_REQUEST_PATTERN.fullmatch(strip_fillers(request)))


def is_explicit_forget_request(clause: str) -> bool:
    """Whether `clause` asks to forget in an unambiguous form. Use it to correct a model's label."""
    return any(statement.kind == "forget" for statement in find_statements(clause, {}))
