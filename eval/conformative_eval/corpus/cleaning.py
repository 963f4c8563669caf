"""Undoing the corpus's tokenisation, and telling a story from its author's remarks."""

import html
import re

_APOSTROPHE = "\N{RIGHT SINGLE QUOTATION MARK}"
_OPENERS = "\N{LEFT DOUBLE QUOTATION MARK}\N{LEFT SINGLE QUOTATION MARK}"
_CLOSER = "\N{RIGHT DOUBLE QUOTATION MARK}"

_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"<newline>|\r\n?", "\n"),
        (r"[^\S\n]+", " "),
        (r" \n ?|\n ", "\n"),
        (r"\n{3,}", "\n\n"),
        (r"`` ?", '"'),
        (r" ?''", '"'),
        (rf" (n['{_APOSTROPHE}]t|N'T|'(?i:s|re|ve|ll|d|m))\b", r"\1"),
        (rf" {_APOSTROPHE} ((?i:s|t|re|ve|ll|d|m|clock|am))\b", rf"{_APOSTROPHE}\1"),
        (r"\b((?i:gon|wan)) (na)\b|\b((?i:got)) (ta)\b|\b((?i:lem|gim)) (me)\b", r"\1\2\3\4\5\6"),
        (r" (\.{2,}|[.,!?;:%](?!\w))", r"\1"),
        (rf" ([)\]{_CLOSER}]|['{_APOSTROPHE}](?=\s|$))", r"\1"),
        (rf"([(\[{_OPENERS}]|[$#](?= \d)) ", r"\1"),
        (r"(?<=--) (?=-)|(?<=\.\.) (?=\.)", ""),
        (r"(?<!\S)(\*{1,3}[^\s*][^*\n]{0,500}[.,!?:\"]) (\*{1,3})(?!\w)", r"\1\2"),
    ]
]
_ENTITY = re.compile(r"& (amp|gt|lt|nbsp|quot) ;")
_KNOWN_TAG = r"(?i:WP|CW|EU|TT|FF|IP|MP|RF|PM|PI|CS|OT|CC|SP|NSFW|writing prompt)"
_ANY_TAG = rf"(?>{_KNOWN_TAG}|[A-Z]{{2}})"
_AND = r"(?: ?[-/\\+,&|] ?| and | or | )"
# One pair of brackets may hold several. Any two capitals are a tag at the start, or after one.
_TAG = re.compile(
    rf"^(?:[\[(] ?{_ANY_TAG}(?:{_AND}{_ANY_TAG})* ?[\])] ?)+"
    rf"|[\[({{] ?{_KNOWN_TAG}(?:{_AND}{_ANY_TAG})* ?[\])}}]"
)
_REMARK = re.compile(
    r"\b(?:first|1st) (?:ever )?(?:time )?(?:post|submi|contribut|wp\b|prompt|response|story here)"
    r"|\b(?:first|1st) (?:time|attempt?|try)\b.{0,30}\b(?:writing|posting|here|contribut)"
    r"|\b(?:any|some|for|your) feedback|feedback (?:is |would be )?(?:welcome|appreciated)"
    r"|constructive criti|criti(?:cism|ques?) (?:is |are )?(?:welcome|appreciated)"
    r"|\b(?:this|the|great|writing|your|a|no) prompts?\b|\b(?:sub)?reddit\b|\br/\w|\bhttps?\b"
    r"|\b(?:re|to |my |this |crap )post(?:ed|ing)?\b(?! (?:office|man))|\bthis (?:thread|sub)\b"
    r"|late to (?:the|this) (?:party|game)|^\W*(?:a (?:bit|little)|hopefully not too) late"
    r"|^\W*(?:edit|note|a/n|disclaimer|fair warning|author's note|forew[ao]rd)\W*:"
    r"|\bthis (?:will|is going to) (?:probably )?(?:get|be) buried|\bspoilers\b|\bnever written\b"
    r"|\bidea (?:that )?I(?:'ve| have) (?:been|had)\b|\bprompts\b(?= (?:when|here|on))"
    r"|\bI (?:wrote|had already written|had fun writing) (?:this|the)\b|\bwanting to write\b"
    r"|\bnot (?:much of|really) a (?:writer|story)|\bhaven't written\b|\bwork in progress\b"
    r"|\bhope you (?:all |guys )?(?:like|enjoy)|\bhere goes\b|\blet me know what you think"
    r"|\bon mobile\b|\bformatting\b|\btypos?\b|\bnsfw\b|\btrigger warning|\bnanowrimo\b"
    r"|\b(?:story|novel|book) (?:idea|(?:that )?I(?:'m| am|'ve been| began) writing)"
    r"|(?-i:\b[OW]P\b)",
    re.IGNORECASE,
)
_REMARK_CHARS = 300


def detokenise(text: str) -> str:
    """Prose as it was typed, from the fairseq form or the Hub's half-restored one."""
    text = _ENTITY.sub(lambda match: html.unescape(f"&{match[1]};"), text)
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text.strip()


def clean_prompt(prompt: str) -> str:
    """Detokenised, on one line, and without the subreddit's tags such as [WP]."""
    return " ".join(detokenise(_TAG.sub(" ", " ".join(prompt.split()))).split())


def opens_with_commentary(story: str) -> bool:
    """Whether the first paragraph speaks to the forum. Dialogue never does."""
    opening = story[:_REMARK_CHARS].partition("\n")[0].replace(_APOSTROPHE, "'")
    return not opening.startswith(('"', *_OPENERS)) and bool(_REMARK.search(opening))
