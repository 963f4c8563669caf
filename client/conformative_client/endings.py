"""What a `finish_reason` says of a text, in the words of the common servers."""

from enum import Enum


class Ending(Enum):
    WHOLE = "stop eos eos_token end_turn stop_sequence tool_calls tool_use function_call"
    CUT_OFF = "length max_tokens max_output_tokens model_length repetition incomplete"
    BROKEN = "abort aborted cancelled error failed timeout"
    WITHHELD = "content_filter content_filtered refusal safety recitation prohibited_content"
    UNKNOWN = ""


_ENDINGS = {reason: ending for ending in Ending for reason in ending.value.split()}


def ending_of(finish_reason: str) -> Ending:
    return _ENDINGS.get(finish_reason.strip().lower(), Ending.UNKNOWN)
