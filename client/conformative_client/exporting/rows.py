"""The two shapes of an export: samples as they are stored, and chats to train on."""

from collections.abc import Iterator

from conformative_client.conversations import Turn, is_only_text, text_of
from conformative_client.exporting.selection import Row, Selection, asked

_IN_THE_CHAT = ("prompt", "text", "messages", "tool_calls")
# TRL tells the kind of a data set by these columns, so a user's own must step aside.
_TRAINERS_OWN = {"prompt", "completion", "chosen", "rejected", "label", "labels", "input_ids"}


class ChatRows:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._names = {name: name for name in selection.columns if name not in _IN_THE_CHAT}
        for name in _TRAINERS_OWN & self._names.keys():
            while self._names[name] in selection.columns:
                self._names[name] = f"source_{self._names[name]}"
        self.columns = ["messages", *self._names.values()]

    def __iter__(self) -> Iterator[Row]:
        for row in self._selection:
            reply = {"role": "assistant", "content": row["text"]}
            if "tool_calls" in row:
                reply["tool_calls"] = row["tool_calls"]
            turns = [*map(_flat, asked(row, self._selection.settings)), reply]
            yield {"messages": turns} | {new: row.get(old) for old, new in self._names.items()}


Shape = Selection | ChatRows  # each has `columns`, and yields rows


def _flat(turn: Turn) -> Turn:
    """Most chat templates take only a string."""
    in_parts = isinstance(turn.get("content"), list) and is_only_text(turn)
    return turn | {"content": text_of(turn)} if in_parts else turn
