"""Which replies are siblings. A reply keeps its row when it is preempted, and after it ends."""

import numpy as np

MEMORY = 4096  # replies that are no longer running


class Groups:
    def __init__(self, max_num_reqs: int, memory: int = MEMORY) -> None:
        self.num_rows = max_num_reqs + memory
        self.row_of_slot = np.full(max_num_reqs, -1)
        self._group_of_row = np.zeros(self.num_rows, np.int64)
        self._row_of_request: dict[str, int] = {}  # from the oldest

    def join(self, slot: int, request_id: str, group: str) -> bool:
        """Give the request in `slot` its row, and say whether the row is new to it."""
        rows, is_new = self._row_of_request, request_id not in self._row_of_request
        if is_new and len(rows) < self.num_rows:
            rows[request_id] = len(rows)
        elif is_new:
            oldest = next(name for name, row in rows.items() if row not in self.row_of_slot)
            rows[request_id] = rows.pop(oldest)
        self.row_of_slot[slot] = rows[request_id]
        self._group_of_row[rows[request_id]] = hash(group)
        return is_new

    def siblings(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows in these slots' groups, and for each slot which of them are its siblings."""
        own = self.row_of_slot[slots]
        groups = self._group_of_row[own]
        rows = np.flatnonzero(np.isin(self._group_of_row, groups))
        return rows, (groups[:, None] == self._group_of_row[rows]) & (own[:, None] != rows)
