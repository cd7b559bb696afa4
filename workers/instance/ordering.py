"""`preserve_ordering`: holds an answer back while an earlier request is unanswered anywhere."""

from ...broker.queue.session import Answer, QueueSession

#: How soon to look again at what is held back.
RECHECK_S = 0.002


class Orderer:
    def __init__(self, consumer: QueueSession) -> None:
        self._consumer = consumer
        self._held: dict[tuple[str, bytes], Answer] = {}

    def __len__(self) -> int:
        return len(self._held)

    def is_blocked_on_retry(self) -> bool:
        return bool(self._consumer.call("XLEN", self._consumer.keys.retry))

    def release(self, answers: list[Answer]) -> list[Answer]:
        """Take these in, and return all that may be committed now, in order."""
        self._held |= {(answer[0].queue, answer[0].entry): answer for answer in answers}
        released = []
        for queue in {queue for queue, _ in self._held}:
            # Entries are delivered in order, so all that came earlier are pending or answered.
            held = {entry for held_queue, entry in self._held if held_queue == queue}
            limit = len(held) + 1
            pending = [row[0] for row in self._consumer.pending(queue, limit)]
            if queue != self._consumer.keys.retry and self.is_blocked_on_retry():
                continue  # Those were taken back, so they came earlier still.
            ours = []
            for entry in pending:
                if entry not in held:
                    break
                ours.append(entry)
            if len(pending) < limit:  # The rest were taken from us. Their commit clears them.
                ours += held.difference(pending)
            released += [self._held.pop((queue, entry)) for entry in ours]
        return released
